#pragma once

#include <fusel/losses/losses.h>

namespace fusel {

struct TopKOptions {
  double temperature = 1;
  std::optional<std::int64_t> vocab_size{}, chunk_rows{};  ///< as in LossOptions
};

/// A teacher's k likeliest ids in each row, with the exact tail and the temperature. Only one chunk
/// of its logits exists at a time, and nothing is recorded.
TopK top_k(const Head& teacher, std::int64_t k, const TopKOptions& options = {});
/// The same of logits, [..., V].
TopK top_k(const Tensor& teacher, std::int64_t k, const TopKOptions& options = {});

}  // namespace fusel
