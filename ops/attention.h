#pragma once
// Tensors are [batch, time, heads, head_dim], as they come out of a projection.

#include <fusel/tensor/tensor.h>

#include <optional>

namespace fusel {

/// What a position does not see, beyond its future.
struct AttentionMask {
  /// A position sees only this many, itself included.
  std::optional<std::int64_t> window{};
  /// The lengths of the documents that fill the batch, row by row. A position sees only its own
  /// document. Without them, each row is one.
  std::vector<std::int64_t> documents{};
};

/// softmax(scale * q · kᵀ) · v, where position t sees positions 0 to t. k and v may have fewer
/// heads than q: each then serves a run of consecutive query heads. `scale` defaults to
/// 1 / sqrt(head_dim).
///
/// In 16 bits on a GPU this is cuDNN's flash attention, which saves q, k, v and the result.
/// Otherwise it saves the first three, and the probabilities exist for 256 positions at a time.
Tensor causal_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                        std::optional<double> scale = {}, const AttentionMask& mask = {});

/// The same for the result of one packed projection, whose heads are the queries', then
/// `num_kv_heads` keys', and as many values'. cuDNN works on that tensor in place.
Tensor packed_attention(const Tensor& qkv, std::int64_t num_kv_heads,
                        std::optional<double> scale = {}, const AttentionMask& mask = {});

/// Rotary positions: turns each pair (x[i], x[i + pairs]) by the angle whose cosine and sine are in
/// the two tables, which are [time, pairs] or [batch, time, pairs]. What lies past 2 · pairs in a
/// head is copied. With `heads`, it turns only that many and copies the rest, as a packed
/// projection's values. Saves the tables, which get no gradient.
Tensor rotary(const Tensor& x, const Tensor& cos, const Tensor& sin,
              std::optional<std::int64_t> heads = {});

}  // namespace fusel
