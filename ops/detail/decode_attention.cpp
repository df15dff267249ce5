// Attention over a KV cache, from two batched GEMMs and a masked softmax.

#include <fusel/ops/detail/attention.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/kernels/attention.h>

namespace fusel {

void append_to_cache(const Tensor& keys, const Tensor& values, const Qkv& qkv,
                     const Tensor& positions) {
  const Tensor k = flatten(qkv.k, 0, 1), v = flatten(qkv.v, 0, 1);
  launch(k.device(), {k.size(0) * k.size(1), k.size(2), compute_dtype(k.dtype())},
         kernels::AppendToCache{.from = {span(k), span(v)},
                                .to = {span(keys), span(values)},
                                .token_strides = {k.stride(0), v.stride(0)},
                                .positions = span(positions),
                                .position_count = positions.numel(),
                                .time = qkv.k.size(1),
                                .kv_heads = keys.size(1),
                                .capacity = keys.size(2),
                                .head_dim = keys.size(3)});
}

Tensor decode_attention(const Tensor& q, const Tensor& keys, const Tensor& values,
                        const Tensor& positions, Int max_len, std::optional<double> scale,
                        std::optional<Int> window) {
  const Int kv_heads = keys.size(1), group = q.size(2) / kv_heads;
  // A multiple of 64 positions keeps the GEMMs aligned, and their shapes few.
  const auto filled = [&](const Tensor& x) {
    return slice(flatten(x, 0, 1), 1, 0, kernels::round_up(max_len, 64));
  };
  const Tensor queries = view(packed(q), {q.size(0) * kv_heads, group, q.size(3)}),
               k = filled(keys);
  const Tensor s = empty({k.size(0), group, k.size(1)}, compute_dtype(q.dtype()), q.device());
  const Tensor p = empty(s.shape(), q.dtype(), q.device()), y = empty_like(queries);
  gemm_into(s, queries, flipped(k), scale.value_or(1 / std::sqrt(q.size(3))));
  launch(p.device(), lane_grid(p, 2),
         kernels::CausalSoftmax{.in = span(s),
                                .out = span(p),
                                .positions = span(positions),
                                .queries = group,
                                .group = group,
                                .kv_heads = kv_heads,
                                .window = window.value_or(max_len)});
  gemm_into(y, p, filled(values));
  return view(y, q.shape());
}

}  // namespace fusel
