#pragma once

#include <fusel/losses/losses.h>
#include <fusel/nn/module.h>
#include <fusel/nn/tokenizer.h>

#include <filesystem>

namespace fusel::nn {

struct ModelSpec;
struct WeightInfo;

/// How a Decoder computes. None of it changes the function.
struct DecoderOptions {
  /// Keeps only each layer's input, and runs the layer again in backward.
  bool recompute = false;
};

struct ForwardOptions {
  std::vector<std::int64_t> documents{};  ///< as in Decoder::head()
  std::vector<std::int64_t> layers{};     ///< whose outputs are wanted, numbered from 0
};

struct DecoderOutput {
  Head head{};
  /// [batch, time, hidden_size] for each of `layers`. The last layer's is before the final norm.
  std::vector<Tensor> hidden_states{};
};

struct GenerateOptions {
  std::int64_t max_new_tokens = 128;
  double temperature = 1;  ///< 0 takes the likeliest token
  double top_p = 1;        ///< draws among the fewest likeliest tokens that have this much mass
  std::vector<std::int64_t> stop_ids{};
  std::uint64_t seed = 0;
  /// The number of the first prompt. The draws depend on the seed and on a prompt's number, so a
  /// long list can be cut into batches in any way.
  std::uint64_t first_prompt = 0;
  std::optional<std::int64_t> vocab_size{};  ///< only this many ids can be drawn
  std::int64_t top_k = 0;                    ///< draws among this many likeliest tokens; 0 is all
  double min_p = 0;  ///< and among those with this share of the likeliest one's probability
  double repetition_penalty = 1;  ///< above 1, the ids that a sequence has already are less likely
  std::int64_t num_answers = 1;   ///< for each prompt
  /// The most sequences at once, and the most tokens in the cache. Unset, the memory decides.
  std::optional<std::int64_t> batch_size{}, cache_tokens{};
};

/// A causal language model as a Hugging Face config.json describes it. docs/models.md lists the
/// families. Parameters have their names in `transformers`. It has no dropout.
///
/// A layer's q, k and v share one tensor, as do its gate and up, so a write to one counts as a
/// write to all.
class Decoder : public Module {
 public:
  /// With random weights. A config that cannot be honoured is refused by the field's name.
  explicit Decoder(std::string_view config_json, DType dtype = DType::f32, Device device = {});
  /// From a folder with config.json, safetensors weights, and perhaps a tokenizer.
  static std::unique_ptr<Decoder> load(const std::filesystem::path& folder,
                                       DType dtype = DType::f32, Device device = {});
  /// The same, with the layers' matrices in FP8: each is quantized as it is read, with a scale for
  /// each row. The rest is in `dtype`. Such a model only runs forward, on this device.
  static std::unique_ptr<Decoder> load_fp8(const std::filesystem::path& folder,
                                           DType dtype = DType::bf16, Device device = {});
  /// With copies of these weights, under their names in `transformers`.
  static std::unique_ptr<Decoder> from_state_dict(std::string_view config_json, StateDict weights,
                                                  DType dtype = DType::f32, Device device = {});
  ~Decoder() override;

  /// Writes model.safetensors, its index, a config.json with every field that the model depends
  /// on, and the tokenizer's files. It replaces files of those names.
  void save(const std::filesystem::path& folder) const;
  /// The same with other values for the weights, such as an earlier state_dict()'s copies.
  void save(const std::filesystem::path& folder, const StateDict& weights) const;
  /// The config as it was given, in a normal form.
  std::string config_json() const;

  /// That of the folder from which it was loaded, or an empty one.
  const Tokenizer& tokenizer() const;
  /// Gives it the tokenizer that it is trained with, as in
  /// student.set_tokenizer(teacher.tokenizer()). The saved folder then splits text, chats and stops
  /// as that does, whatever the model's family.
  void set_tokenizer(const Tokenizer& tokenizer);

  void set_options(const DecoderOptions& options);

  std::int64_t vocab_size() const;
  std::int64_t hidden_size() const;
  std::int64_t num_layers() const;
  /// The longest sequence that it takes.
  std::int64_t max_positions() const;

  /// For [batch, time] tokens: the last hidden states and the output layer, ready for a loss.
  /// In packed rows, `documents` are the lengths of the sequences that fill them, row by row. Each
  /// has its own positions and sees no other, so it scores as it does alone.
  Head head(const Tensor& tokens, const std::vector<std::int64_t>& documents = {}) const;
  /// [batch, time, vocab], in at least f32.
  Tensor logits(const Tensor& tokens, const std::vector<std::int64_t>& documents = {}) const;

  /// head(), and the hidden states of chosen layers.
  DecoderOutput forward(const Tensor& tokens, const ForwardOptions& options = {}) const;

  /// Continues each prompt, and returns the new tokens: `num_answers` lists for one prompt after
  /// another. They end with a stop id, at max_new_tokens, or where the model has no more positions.
  std::vector<std::vector<std::int64_t>> generate(
      const std::vector<std::vector<std::int64_t>>& prompts,
      const GenerateOptions& options = {}) const;

  // The types of these are private to the library.
  struct Network;
  Decoder(ModelSpec spec, const std::function<Tensor(const WeightInfo&)>& make);
  Network& network() const { return *network_; }

 private:
  std::unique_ptr<Network> network_;
};

}  // namespace fusel::nn
