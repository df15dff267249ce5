#pragma once

#include <fusel/data/cache.h>

#include <functional>

namespace fusel::data {

struct ImportOptions {
  /// A request that only scores a prompt must still generate a token. So where a prompt has
  /// log-probabilities, what was generated after it is left out, unless this is set.
  bool keep_generated = false;
  /// The temperature at which generated tokens were scored, in place of what a line implies.
  std::optional<double> generated_temperature{};
};

/// What a file turned out to hold, in rows, so that a caller can advise its user.
struct ImportSummary {
  std::int64_t prompt_rows = 0;  ///< which both servers score at temperature 1
  std::int64_t generated_rows = 0;
  std::int64_t left_out_rows = 0;      ///< which keep_generated would have kept
  std::int64_t renormalized_rows = 0;  ///< which axolotl has scaled to sum to 1, without a tail
};

/// Calls `take` with each sequence in a JSON Lines file of top log-probabilities from vLLM, SGLang
/// or axolotl; docs/formats.md has the layouts. A sequence has its rows' temperature, unless
/// neither its line nor the options tell it. An Error, from `take` too, names the line.
ImportSummary read_logprob_lines(const std::filesystem::path& path,
                                 const std::function<void(const CachedSequence&)>& take,
                                 const ImportOptions& options = {});

}  // namespace fusel::data
