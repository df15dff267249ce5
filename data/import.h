#pragma once

#include <fusel/data/cache.h>

#include <functional>

namespace fusel::data {

/// Calls `take` with each sequence in a JSON Lines file of top log-probabilities from vLLM, SGLang
/// or axolotl; docs/formats.md has the three layouts. An Error, from `take` too, names the line.
void read_logprob_lines(const std::filesystem::path& path,
                        const std::function<void(const CachedSequence&)>& take);

}  // namespace fusel::data
