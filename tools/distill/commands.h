#pragma once
// The commands of fusel-distill. docs/distill.md describes their flags.

#include <fusel/fusel.h>

#include "flag_table.h"
#include "ranks.h"

namespace distill {

namespace fs = std::filesystem;
using namespace fusel;
using Int = std::int64_t;

/// A default step or batch has this many tokens on each rank.
inline constexpr Int default_step_tokens = 16384;

/// Every command's flags. An empty path is one that was not given. A field without a value here
/// gets a default from the device, the data or the student.
struct Settings {
  FlagTable flags;

  std::string teacher, student, tokenizer, tokens, cache, input, run, out, json;
  std::string eval_tokens, eval_cache;
  std::optional<int> token_bits;
  bool allow_tokenizer_mismatch = false, keep_generated = false, skip_bad = false;
  std::optional<double> generated_temperature;
  std::string device_name;
  Device device;
  Ranks ranks;
  double timeout = 600;
  DType dtype{};
  Int seq_len{}, batch{}, top_k = 32, shard_rows = 1 << 16;
  std::optional<Int> max_tokens;
  LossOptions objective;
  Tail tail = Tail::bucket;

  nn::GenerateOptions generation{.max_new_tokens = 2048};
  double on_policy = 0, hidden_weight = 0;
  std::vector<Int> teacher_layers;

  Int layers{}, width{}, heads{};
  std::vector<Int> keep_layers;
  std::vector<std::string> freeze;
  std::optional<Int> step_tokens;
  Int steps{}, accumulate = 1, warmup{};
  double epochs = 1, lr{}, weight_decay = 0.1, clip = 1;
  std::uint64_t seed = 0;
  std::optional<Int> save_every;
  double save_minutes = 5;
  Int eval_every{}, eval_max_tokens = 1 << 16;
  bool resume = false, overwrite = false, recompute = false, deterministic = false;

  data::BatchOptions batching(Int vocab_size, Int most_tokens = INT64_MAX) const {
    return {.batch_size = std::max<Int>(batch, 1),
            .seq_len = seq_len,
            .vocab_size = vocab_size,
            .seed = seed,
            .device = device,
            .max_tokens = most_tokens};
  }
};

void make_cache(Settings& settings);
void import_cache(const Settings& settings);
/// Returns false if a signal stopped it early.
bool train(Settings& settings);
void export_model(const Settings& settings);
void evaluate(Settings& settings);
void generate(Settings& settings);

/// The text of --version: the build, its libraries and the devices.
std::string describe_build();

/// Each command that runs a model calls this once its inputs are accepted, so that a refusal is
/// still the only line that it prints.
void announce_device(const Settings& settings);
/// Says what became of the documents or sequences, if there are any.
void announce_packing(const data::Batches& batches);

}  // namespace distill
