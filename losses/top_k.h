#pragma once

#include <fusel/losses/losses.h>

namespace fusel {

struct TopKOptions {
  double temperature = 1;
  std::optional<std::int64_t> vocab_size{}, chunk_rows{};  ///< as in LossOptions
  /// The draws from the rest of each row. They are evenly spaced in its cumulative probability,
  /// from an offset in [0, 1), which is random unless `offsets` has one for each row.
  std::int64_t samples = 0;
  Tensor offsets{};
};

/// A teacher's k likeliest ids in each row, with the exact tail and the temperature. Only one chunk
/// of its logits exists at a time, and nothing is recorded.
TopK top_k(const Head& teacher, std::int64_t k, const TopKOptions& options = {});
/// The same of logits, [..., V].
TopK top_k(const Tensor& teacher, std::int64_t k, const TopKOptions& options = {});

/// The same teacher with its M samples as further ids, each with 1 / M of the tail, and Tail::drop.
/// Cross-entropy and its gradient, which is also forward KL's, then have the dense values as their
/// means over the draws. The other divergences do not.
TopK with_samples(const TopK& teacher);

}  // namespace fusel
