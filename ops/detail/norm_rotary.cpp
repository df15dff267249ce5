// What lies between the packed projection and attention: one kernel for bf16 on a GPU, and plain
// ops elsewhere.

#include <fusel/ops/attention.h>
#include <fusel/ops/copies.h>
#include <fusel/ops/detail/attention.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/kernels/attention.h>
#include <fusel/ops/norm.h>
#include <fusel/ops/reduce.h>

namespace fusel {
namespace {

Tensor in_plain_ops(Tensor qkv, const NormRotaryOptions& o) {
  if (o.q_weight.defined()) {
    const auto normed = [&](const Tensor& x, const Tensor& weight) {
      const Tensor rows = weight.numel() > x.size(3) ? flatten(x, 2) : x;
      return view(rms_norm(rows, weight, {.eps = o.eps, .offset = o.offset}), x.shape());
    };
    const auto [q, k, v] = split_heads(qkv, o.kv_heads);
    qkv = cat({normed(q, o.q_weight), normed(k, o.k_weight), v}, 2);
  }
  if (o.cos.defined()) qkv = rotary(qkv, o.cos, o.sin, qkv.size(2) - o.kv_heads);
  if (o.slots.defined()) append_to_cache(o.keys, o.values, split_heads(qkv, o.kv_heads), o.slots);
  return qkv;
}

kernels::NormRotary describe(const Tensor& qkv, const NormRotaryOptions& o) {
  const Int pairs = o.cos.defined() ? o.cos.size(-1) : 0, size = qkv.size(3);
  return {.q_weight = span(o.q_weight),
          .k_weight = span(o.k_weight),
          .cos = data_of<float>(o.cos),
          .sin = data_of<float>(o.sin),
          .keys = span(o.keys),
          .values = span(o.values),
          .slots = data_of<Int>(o.slots),
          .cache = {o.kv_heads, size},
          .tokens = extent(qkv, 0, 2),
          .heads = static_cast<int>(qkv.size(2) - 2 * o.kv_heads),
          .kv_heads = static_cast<int>(o.kv_heads),
          .head_dim = static_cast<int>(size),
          .pairs = static_cast<int>(pairs),
          .table_rows = static_cast<unsigned>(pairs > 0 ? o.cos.numel() / pairs : 1),
          .eps = static_cast<float>(o.eps),
          .offset = static_cast<float>(o.offset),
          .over_all_heads = o.q_weight.defined() && o.q_weight.numel() > size};
}

bool suits_kernel(const Tensor& qkv, const NormRotaryOptions& o) {
  const auto suits = [](const Tensor& x, DType dtype) {
    return !x.defined() || (x.dtype() == dtype && x.is_contiguous() && is_aligned(x));
  };
  return qkv.device().is_cuda() && !portable_kernels() && suits(qkv, DType::bf16) &&
         suits(o.q_weight, DType::bf16) && suits(o.k_weight, DType::bf16) &&
         suits(o.cos, DType::f32) && suits(o.sin, DType::f32) && describe(qkv, o).has_kernel();
}

/// The op saves its input if it has norms, their weights, and the tables.
Grads norm_rotary_backward(const Backward& pass, NormRotaryOptions o) {
  o.q_weight = pass.saved(1), o.k_weight = pass.saved(2);
  o.cos = pass.saved(3), o.sin = pass.saved(4);
  const Tensor g = is_exclusive(pass.grad()) ? pass.grad() : copy_of(pass.grad());
  kernels::NormRotary args = describe(g, o);
  args.in = span(pass.saved(0)), args.out = span(g);
  const Int slabs = std::min<Int>(args.tokens, Int{12} * runtime::gpu(g.device()).sm_count),
            queries = Int{args.heads} * args.head_dim, keys = o.kv_heads * args.head_dim;
  const Tensor sums = pass.needs_grad(1) || pass.needs_grad(2)
                          ? empty({slabs, queries + keys}, DType::f32, g.device())
                          : Tensor{};
  if constexpr (runtime::built_with_cuda)
    args.backward(current_stream(g.device()), slabs, span(sums));
  if (!sums.defined()) return {g, {}, {}};
  const Tensor total = sum_of_rows(sums);
  const auto part = [&](Int first, Int count, const Tensor& weight) {
    return sum(view(narrow(total, 0, first, count), {-1, weight.numel()}), 0);
  };
  return {g, part(0, queries, o.q_weight), part(queries, keys, o.k_weight)};
}

}  // namespace

Tensor norm_rotary(Tensor qkv, const NormRotaryOptions& o) {
  const bool has_work = o.q_weight.defined() || o.cos.defined() || o.slots.defined();
  if (!has_work || !suits_kernel(qkv, o)) return in_plain_ops(std::move(qkv), o);
  const bool saves =
      o.q_weight.defined() && (needs_grad(qkv) || needs_grad(o.q_weight) || needs_grad(o.k_weight));
  const Tensor y = !saves && is_exclusive(qkv) ? qkv.detach() : empty_like(qkv);
  kernels::NormRotary args = describe(qkv, o);
  args.in = span(qkv), args.out = span(y);
  if constexpr (runtime::built_with_cuda) args.forward(current_stream(y.device()));
  return record(
      "norm_rotary", y,
      {.inputs = {qkv, o.q_weight, o.k_weight},
       .saved = {saves ? qkv : Tensor{}, o.q_weight, o.k_weight, o.cos, o.sin}},
      [sizes = NormRotaryOptions{.kv_heads = o.kv_heads, .eps = o.eps, .offset = o.offset}](
          const Backward& pass) { return norm_rotary_backward(pass, sizes); });
}

}  // namespace fusel
