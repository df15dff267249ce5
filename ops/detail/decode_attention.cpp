// Attention over a paged KV cache. Each row reads only its own keys and values.

#include <fusel/ops/detail/attention.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/kernels/attention.h>
#include <fusel/ops/kernels/paged_cache.h>

namespace fusel {

void append_to_cache(const Tensor& keys, const Tensor& values, const Qkv& qkv,
                     const Tensor& slots) {
  const Tensor k = flatten(qkv.k, 0, 1), v = flatten(qkv.v, 0, 1);
  launch(k.device(), {k.size(0) * k.size(1), k.size(2), compute_dtype(k.dtype())},
         kernels::AppendToCache{.from = {span(k), span(v)},
                                .to = {span(keys), span(values)},
                                .token_strides = {k.stride(0), v.stride(0)},
                                .slots = static_cast<const Int*>(slots.data_ptr()),
                                .layout = {keys.size(1), keys.size(3)}});
}

Tensor decode_attention(const Tensor& q, const Tensor& keys, const Tensor& values,
                        const Tensor& block_table, const Tensor& positions,
                        std::optional<double> scale, std::optional<Int> window) {
  const Int heads = q.size(2), rows = q.size(0) * heads,
            longest = block_table.size(1) * keys.size(2);
  const kernels::PagedRows paged{.layout = {keys.size(1), keys.size(3)},
                                 .table = static_cast<const Int*>(block_table.data_ptr()),
                                 .positions = static_cast<const Int*>(positions.data_ptr()),
                                 .heads = heads,
                                 .longest = longest,
                                 .window = window.value_or(longest)};
  const double factor = scale.value_or(1 / std::sqrt(q.size(3)));
  Tensor y = empty_like(q);
  if constexpr (runtime::built_with_cuda) {
    if (q.device().is_cuda() && !portable_kernels() && q.dtype() == DType::bf16 &&
        q.size(3) % 8 == 0 && q.size(3) <= 256) {
      kernels::attend_on_tensor_cores(current_stream(q.device()), q.size(0),
                                      {paged, span(q), span(keys), span(values), span(y),
                                       q.stride(0), static_cast<float>(factor)});
      return y;
    }
  }
  const DType compute = compute_dtype(q.dtype());
  const Tensor queries = packed(q), p = empty({rows, longest}, compute, q.device());
  launch(q.device(), {rows, longest, compute},
         kernels::PagedScores{paged, span(queries), span(keys), span(p), factor});
  launch(q.device(), lane_grid(p, 1),
         kernels::CausalSoftmax{.in = span(p),
                                .out = span(p),
                                .positions = span(positions),
                                .queries = heads,
                                .group = heads,
                                .kv_heads = 1,
                                .window = paged.window});
  launch(q.device(), {rows, q.size(3), compute},
         kernels::PagedValues{paged, span(p), span(values), span(y)});
  return y;
}

}  // namespace fusel
