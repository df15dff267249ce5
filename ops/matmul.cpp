#include <fusel/ops/detail/raw.h>
#include <fusel/ops/linear.h>

namespace fusel {
namespace {

/// a · b, for matrices or equal batches of them.
Tensor recorded_gemm(const Tensor& a, const Tensor& b) {
  const Tensor y = empty(a.shape().with(a.dim() - 1, b.size(-1)), a.dtype(), a.device());
  gemm_into(y, a, b);
  const Recording recording{.inputs = {a, b},
                            .saved = {needs_grad(b) ? a : Tensor{}, needs_grad(a) ? b : Tensor{}}};
  return record("matmul", y, recording, [column_major = b.stride(-2) == 1](const Backward& pass) {
    const Tensor g = blas_readable(pass.grad()), &a = pass.saved(0), &b = pass.saved(1);
    Grads grads(2);
    if (pass.needs_grad(0)) grads[0] = recorded_gemm(g, flipped(b));
    if (!pass.needs_grad(1)) return grads;
    // It is laid out as b is, so that a weight which came in transposed can adopt its gradient.
    grads[1] = column_major ? flipped(recorded_gemm(flipped(g), a)) : recorded_gemm(flipped(a), g);
    return grads;
  });
}

}  // namespace

Tensor matmul(const Tensor& a, const Tensor& b) {
  require_floating("matmul", a);
  require_alike("matmul", a, "the left operand", b, "the right");
  if (a.dim() == 0 || b.dim() == 0 || a.size(-1) != b.size(b.dim() == 1 ? 0 : -2)) {
    fail("matmul: cannot multiply shapes {} and {}", a.shape(), b.shape());
  }
  if (b.dim() == 1) return squeeze(matmul(a, unsqueeze(b, 1)), -1);
  if (b.dim() == 2)
    return reshape(recorded_gemm(as_rows(a), b), a.shape().with(a.dim() - 1, b.size(1)));
  if (a.dim() == 1) return squeeze(matmul(unsqueeze(a, 0), b), -2);

  const auto leading = [](const Tensor& x) {
    return Shape(x.shape().begin(), x.shape().end() - 2);
  };
  const Shape batch = broadcast_shapes("matmul", leading(a), leading(b));
  const auto stacked = [&](const Tensor& x) {
    const Shape whole = batch.appending(x.size(-2)).appending(x.size(-1));
    return reshape(whole == x.shape() ? x : expand(x, whole),
                   {batch.numel(), x.size(-2), x.size(-1)});
  };
  return reshape(recorded_gemm(stacked(a), stacked(b)),
                 batch.appending(a.size(-2)).appending(b.size(-1)));
}

}  // namespace fusel
