#pragma once
// The four commands of fusel-distill. docs/distill.md describes their flags.

#include <fusel/fusel.h>

#include <fmt/core.h>

namespace distill {

using Int = std::int64_t;

/// Every command's flags. An empty path is one that was not given.
struct Settings {
  std::string teacher, student, tokens, cache, input, out, json, eval_tokens;
  fusel::Device device;
  fusel::DType dtype = fusel::DType::f32;
  Int seq_len = 512, batch = 8, top_k = 32, shard_rows = 1 << 16;
  std::optional<Int> max_tokens;
  fusel::LossOptions objective;
  fusel::Tail tail = fusel::Tail::bucket;

  Int layers = 0, width = 0, heads = 0;
  Int steps = 1000, accumulate = 1, warmup = -1;
  double lr = 6e-4, weight_decay = 0.1, clip = 1;
  std::uint64_t seed = 0;
  Int save_every = 200, eval_every = 200, eval_max_tokens = 1 << 16;
  bool resume = false, overwrite = false;
};

void make_cache(const Settings& settings);
void import_cache(const Settings& settings);
/// False if a signal stopped it early.
bool train(Settings settings);
void evaluate(const Settings& settings);

struct Scores {
  double nll = 0, kl = 0, agreement = 0;  // means
  Int tokens = 0;
};

/// Over the first `most_tokens`, in consecutive windows. `teacher` may be null.
Scores score(const fusel::nn::Decoder& model, const fusel::nn::Decoder* teacher,
             const fusel::data::TokenFile& tokens, Int most_tokens, const Settings& settings);

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> message, Args&&... args) {
  throw fusel::Error(fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace distill
