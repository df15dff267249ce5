#pragma once
// The commands of fusel-distill. docs/distill.md describes their flags.

#include <fusel/fusel.h>
#include <fusel/io/detail/json.h>

#include "ranks.h"

namespace distill {

namespace fs = std::filesystem;
using namespace fusel;
using Int = std::int64_t;

/// Every command's flags. An empty path is one that was not given.
struct Settings {
  std::string teacher, student, tokenizer, tokens, cache, input, run, out, json, eval_tokens;
  std::optional<int> token_bits;
  bool allow_tokenizer_mismatch = false, keep_generated = false;
  std::optional<double> generated_temperature;
  std::string device_name;
  Device device;
  Ranks ranks;
  double timeout = 600;
  DType dtype = DType::f32;
  Int seq_len = 512, batch = 8, top_k = 32, shard_rows = 1 << 16;
  std::optional<Int> max_tokens;
  LossOptions objective;
  Tail tail = Tail::bucket;

  nn::GenerateOptions generation;
  double on_policy = 0, hidden_weight = 0;

  Int layers = 0, width = 0, heads = 0;
  std::vector<Int> keep_layers;
  std::vector<std::string> freeze;
  Int steps = 1000, accumulate = 1, warmup = -1;
  double lr = 6e-4, weight_decay = 0.1, clip = 1;
  std::uint64_t seed = 0;
  Int save_every = 200, eval_every = 200, eval_max_tokens = 1 << 16;
  bool resume = false, overwrite = false, recompute = false, deterministic = false;

  data::BatchOptions batching(Int vocab_size, Int most_tokens = INT64_MAX) const {
    return {.batch_size = batch,
            .seq_len = seq_len,
            .vocab_size = vocab_size,
            .seed = seed,
            .device = device,
            .max_tokens = most_tokens,
            .rank = ranks.rank(),
            .ranks = ranks.size()};
  }
};

void make_cache(const Settings& settings);
void import_cache(const Settings& settings);
/// Returns false if a signal stopped it early.
bool train(Settings settings);
void export_model(const Settings& settings);
void evaluate(const Settings& settings);
void generate(const Settings& settings);

/// The text of --version: the build, its libraries and the devices.
std::string describe_build();

/// These are means over the tokens.
struct Scores {
  double nll = 0, kl = 0, agreement = 0;
  Int tokens = 0;
};

/// Scores the first `most_tokens`, in consecutive windows or packed rows. `teacher` may be null.
/// Every rank calls it, and takes its turn at the batches.
Scores score(const nn::Decoder& model, const nn::Decoder* teacher, const data::TokenFile& tokens,
             Int most_tokens, const Settings& settings);

/// Each command that runs a model calls this once its inputs are accepted, so that a refusal is
/// still the only line that it prints.
void announce_device(const Settings& settings);
/// Warns if `count` documents have no prompt before their last turn, unless it is 0.
void warn_of_missing_prompts(Int count);
/// Says what became of the documents of `source`, if it has any.
void announce_packing(const std::string& source, const data::Batches& batches);

}  // namespace distill
