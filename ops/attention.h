#pragma once
// Tensors are [batch, time, heads, width], as they come out of a projection.

#include <fusel/tensor/tensor.h>

#include <optional>

namespace fusel {

/// softmax(scale * q · kᵀ) · v, where position t sees positions 0 to t. k and v may have fewer
/// heads than q: each then serves a run of consecutive query heads. `scale` defaults to 1 /
/// sqrt(width). Saves q, k and v; the probabilities exist for only 256 positions at a time.
Tensor causal_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                        std::optional<double> scale = {});

/// Rotary positions: turns each pair (x[i], x[i + width / 2]) by the angle whose cosine and sine
/// are in the two [time, width / 2] tables. Saves the tables, which get no gradient.
Tensor rotary(const Tensor& x, const Tensor& cos, const Tensor& sin);

}  // namespace fusel
