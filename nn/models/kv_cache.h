#pragma once

#include <fusel/ops/attention.h>
#include <fusel/ops/detail/attention.h>

namespace fusel::nn {

/// One layer's keys and values during generation. Prompts are padded on the left, so that all rows
/// fill the same slot next.
class KvCache {
 public:
  /// `starts` is [batch, capacity], and has each row's first slot in all its columns.
  explicit KvCache(Tensor starts) : starts_(std::move(starts)) {}

  /// Stores the keys and the values, and attends to all that is stored. The first call brings the
  /// prompts, with their padding as documents of `mask`. Each later one brings one token a row.
  Tensor attend(const Qkv& qkv, std::optional<double> scale, const AttentionMask& mask);

 private:
  Tensor starts_;
  Tensor keys_, values_;  // They are [batch, kv_heads, capacity, head_dim].
  std::int64_t filled_ = 0;
};

}  // namespace fusel::nn
