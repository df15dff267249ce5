#pragma once
// The models and the data of a distillation, opened and checked before any weights are loaded.
// docs/distill.md describes the options and their defaults, under their flags' names.

#include <fusel/nn/pruning.h>
#include <fusel/train/checkpoint.h>
#include <fusel/train/data_loader.h>

namespace fusel::nn {
struct ModelSpec;
}

namespace fusel::training {

struct StudentOptions {
  /// A model's folder, or a config.json for new weights. Without it the student is a new Llama.
  std::string source{};
  nn::PrunedSize shape{};  ///< that of a new Llama, or that to which the source is pruned
  std::vector<std::int64_t> keep_layers{};  ///< of the source's, in place of pruning
  std::optional<std::int64_t> vocab_size{};
  std::string tokenizer{};  ///< a model's folder
};

/// An empty path is one that is not given.
struct InputOptions {
  std::string teacher{}, tokens{}, cache{}, eval_tokens{}, eval_cache{};
  StudentOptions student{};
  std::optional<int> token_bits{};
  std::optional<std::int64_t> seq_len{};  ///< a new Llama has at least this many positions
  bool allow_tokenizer_mismatch = false, fp8_teacher = false;
};

struct MemoryOptions {
  DType dtype = DType::f32;
  Device device{};
  Method method = Method::fused;
  bool freezes = false, has_hidden_term = false;
  /// These are chosen if they are unset.
  std::optional<std::int64_t> batch_size{};
  std::optional<bool> recompute{};
};

struct MemoryPlan {
  std::int64_t batch_size;
  bool recompute;
};

class Inputs {
 public:
  /// A resumed run has its student from the checkpoint, which must stay until the student is made.
  explicit Inputs(InputOptions options, const Checkpoint* resumed = nullptr);

  /// With the tokenizer by which it reads and stops as it is trained. If this prunes it, only then
  /// do student() and teacher_layers() know which layers it has.
  std::unique_ptr<nn::Decoder> make_student(DType dtype, Device device);
  /// It is null if there is no live teacher.
  std::unique_ptr<nn::Decoder> load_teacher(DType dtype, Device device) const;

  /// The options with what was chosen for a new student.
  const StudentOptions& student() const { return options_.student; }
  std::int64_t vocab_size() const;
  /// The longest row that both models take, and a refusal of a longer one.
  std::int64_t max_positions() const;
  void require_positions(std::int64_t time, std::int64_t seq_len) const;
  /// From 0.035 / width for a whole pretrained student, up to 0.7 / width for one that has lost
  /// much of its layers and takes large steps. A new one has 0.35 / width.
  double learning_rate(const DataLoader& loader) const;
  /// For each of the student's layers, the teacher's that it came from, or that is as deep.
  std::vector<std::int64_t> teacher_layers() const;
  /// How a step fits the device. It refuses at once a run that cannot.
  MemoryPlan plan_memory(const DataLoader& loader, const MemoryOptions& options) const;
  /// Refuses a cache that is not at this temperature, or whose teacher is the model in `out`.
  void require_cache_fits(double temperature, const std::string& out) const;
  /// A line on the student.
  std::string describe() const;

  data::Source source;
  std::optional<data::Source> held_out;
  Hashes hashes;  ///< for RunOptions

 private:
  void choose_student(const nn::Tokenizer& of_data);
  nn::ModelSpec cut_down(const nn::ModelSpec& whole);
  bool is_pretrained() const;

  InputOptions options_;
  const Checkpoint* resumed_;
  std::shared_ptr<const nn::ModelSpec> student_, teacher_, whole_;
  std::optional<nn::PrunedSize> pruning_;
  nn::Tokenizer tokenizer_;
};

}  // namespace fusel::training
