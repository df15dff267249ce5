#pragma once
// The jobs around a training run. Each does what the command of fusel-distill that it names does,
// and docs/distill.md describes its options under their flags' names.

#include <fusel/data/import.h>
#include <fusel/nn/pruning.h>
#include <fusel/train/trainer.h>

namespace fusel::training {

/// How a model is run over a token file. What is unset is chosen from the data and the memory.
struct InferenceOptions {
  std::string model{}, tokens{};
  DType dtype = DType::f32;
  Device device{};
  bool fp8_teacher = false;  ///< In `eval` that is not the model, but its teacher.
  std::optional<std::int64_t> batch_size{}, seq_len{}, max_tokens{}, vocab_size{};
  std::optional<int> token_bits{};
  bool allow_tokenizer_mismatch = false;
  dist::Ranks ranks{};
  /// The first rank calls it when all has been checked, if there is work to do.
  std::function<void()> on_start{};
};

struct CacheOptions {
  std::string out{};
  std::int64_t top_k = 32, samples = 0;
  double temperature = 1;
  std::int64_t shard_rows = 1 << 16;
};

/// What a job has written, with what an earlier try had.
struct Written {
  std::int64_t sequences = 0, tokens = 0;
  std::int64_t stopped = 0;  ///< the completions that end in a stop token
};

/// `cache`
Written make_cache(const InferenceOptions& teacher, const CacheOptions& options);
/// The flags with which the cache in a folder was begun, as a JSON object.
std::string recipe_of_cache(const std::string& out);

struct ImportCacheOptions {
  std::string input{}, tokenizer{};
  std::int64_t vocab_size = 0;
  data::ImportOptions lines{};
  bool allow_tokenizer_mismatch = false;
};
/// `import`
Written import_cache(const ImportCacheOptions& from, const CacheOptions& to);

struct CompletionOptions {
  std::string out{};
  nn::GenerateOptions generation{.max_new_tokens = 2048};  ///< The stop ids come from the inputs.
  bool overwrite = false, skip_bad = false;
};
/// `generate`. Only the first rank learns what was written.
Written write_completions(const InferenceOptions& model, const CompletionOptions& options);
/// The flags of sampling that a model's generation_config.json gives, as a JSON object.
std::string sampling_of_model(const std::string& folder);
/// The flags with which unfinished completions were begun, as JSON. It is null if there are none.
std::string recipe_of_completions(const std::string& out);

/// `eval`. The terms are `nll` and `perplexity`, and with a teacher `kl` and `top1_agreement`.
Scores score_model(const InferenceOptions& model, const std::string& teacher = {});

struct ExportOptions {
  std::string run{}, out{}, tokenizer{};
  std::optional<DType> dtype{};
  bool overwrite = false, allow_tokenizer_mismatch = false;
};
/// `export`. It returns the checkpoint's step.
std::int64_t export_model(const ExportOptions& options);

struct PruneOptions {
  std::string out{};
  nn::PrunedSize size{};
  bool overwrite = false;
};
/// `prune`. It returns a few lines on what was kept.
std::string prune_model(const InferenceOptions& model, const PruneOptions& options);

/// The compilers, the libraries and the devices, a line each.
std::string describe_build();

/// A limit on file sizes, a closed pipe, and a mapped file that shrinks then give a message and
/// status 1, as a full disk does.
void turn_signals_into_errors();

}  // namespace fusel::training
