#include <fusel/autograd/record.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/kernels/gemm.h>
#include <fusel/ops/products.h>
#include <fusel/ops/views.h>
#include <fusel/tensor/factories.h>

namespace fusel {
namespace {

/// Whether BLAS can read x with `inner` as its contiguous dimension.
bool is_major(const Tensor& x, int inner, int outer) {
  return (x.stride(inner) == 1 || x.size(inner) == 1) &&
         (x.stride(outer) >= x.size(inner) || x.size(outer) == 1);
}

Tensor readable(const Tensor& x) {
  return is_major(x, -1, -2) || is_major(x, -2, -1) ? x : copy_of(x);
}

kernels::Matrix matrix(const Tensor& x) {
  const bool transposed = !is_major(x, -1, -2);
  const int inner = transposed ? -2 : -1, outer = transposed ? -1 : -2;
  return {span(x), transposed, std::max(x.stride(outer), x.size(inner)),
          x.dim() == 3 ? x.stride(0) : 0};
}

/// a · b + bias in `dtype`, for matrices or equal batches of them.
Tensor recorded_gemm(const char* op, const Tensor& a, const Tensor& b, const Tensor& bias,
                     DType dtype) {
  const Tensor y = empty(a.shape().with(a.dim() - 1, b.size(-1)), dtype, a.device());
  if (bias.defined()) map_into(y, Fn::copy, {bias});
  gemm_into(y, a, b, 1, bias.defined() ? 1 : 0);

  const Recording recording{.inputs = {a, b, bias},
                            .saved = {needs_grad(b) ? a : Tensor{}, needs_grad(a) ? b : Tensor{}}};
  return record(
      op, y, recording, [op, own = a.dtype(), flipped = b.stride(-2) == 1](const Backward& pass) {
        const auto times = [&](const Tensor& l, const Tensor& r) {
          return recorded_gemm(op, l, r, {}, own);
        };
        const auto t = [](const Tensor& x) { return transpose(x, -1, -2); };
        const Tensor g = readable(pass.grad().to(own)), &a = pass.saved(0), &b = pass.saved(1);
        Grads grads(3);
        if (pass.needs_grad(0)) grads[0] = times(g, t(b));
        // Laid out as b is, so that a weight which came in transposed can adopt its gradient.
        if (pass.needs_grad(1)) grads[1] = flipped ? t(times(t(g), a)) : times(t(a), g);
        if (pass.needs_grad(2)) grads[2] = sum_to(pass.grad(), {g.size(-1)});
        return grads;
      });
}

Tensor times_matrix(const char* op, const Tensor& x, const Tensor& m, const Tensor& bias,
                    DType dtype) {
  const Tensor rows = reshape(x, {extent(x, 0, x.dim() - 1), x.size(-1)});
  return reshape(recorded_gemm(op, rows, m, bias, dtype), x.shape().with(x.dim() - 1, m.size(1)));
}

}  // namespace

void gemm_into(const Tensor& out, const Tensor& a, const Tensor& b, double alpha, double beta) {
  if (out.numel() == 0) return;
  if (a.size(-1) == 0) {
    return beta == 0 ? map_into(out, Fn::copy, {0}) : map_into(out, Fn::mul, {out, beta});
  }
  const Tensor left = readable(a), right = readable(b);
  kernels::gemm(out.device(), {.batch = out.dim() == 3 ? out.size(0) : 1,
                               .m = out.size(-2),
                               .n = out.size(-1),
                               .k = a.size(-1),
                               .a = matrix(left),
                               .b = matrix(right),
                               .c = matrix(out),
                               .alpha = alpha,
                               .beta = beta});
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias,
              std::optional<DType> dtype) {
  require_floating("linear", x);
  require_alike("linear", x, "input", weight, "weight");
  if (x.dim() == 0 || weight.dim() != 2 || x.size(-1) != weight.size(1)) {
    fail("linear: input {} and weight {} must be [..., in] and [out, in]", x.shape(),
         weight.shape());
  }
  if (bias.defined()) {
    require_floating("linear", bias, "bias");
    require_same_device("linear", x, "input", bias, "bias");
    require_shape("linear", bias, "bias", {weight.size(0)});
  }
  const DType out = dtype.value_or(x.dtype());
  if (!is_floating(out)) fail("linear: dtype must be floating, but is {}", out);
  const DType direct = out == x.dtype() ? out : compute_dtype(x.dtype());
  return times_matrix("linear", x, transpose(weight, 0, 1), bias, direct).to(out);
}

Tensor matmul(const Tensor& a, const Tensor& b) {
  require_floating("matmul", a);
  require_alike("matmul", a, "the left operand", b, "the right");
  if (a.dim() == 0 || b.dim() == 0 || a.size(-1) != b.size(b.dim() == 1 ? 0 : -2)) {
    fail("matmul: cannot multiply shapes {} and {}", a.shape(), b.shape());
  }
  if (b.dim() == 1) return squeeze(matmul(a, unsqueeze(b, 1)), -1);
  if (b.dim() == 2) return times_matrix("matmul", a, b, {}, a.dtype());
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
  return reshape(recorded_gemm("matmul", stacked(a), stacked(b), {}, a.dtype()),
                 batch.appending(a.size(-2)).appending(b.size(-1)));
}

}  // namespace fusel
