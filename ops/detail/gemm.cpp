// From tensors to the arguments of BLAS.

#include <fusel/ops/detail/raw.h>
#include <fusel/ops/kernels/gemm.h>

namespace fusel {
namespace {

/// Whether BLAS can read x with `inner` as its contiguous dimension.
bool is_major(const Tensor& x, int inner, int outer) {
  return (x.stride(inner) == 1 || x.size(inner) == 1) &&
         (x.stride(outer) >= x.size(inner) || x.size(outer) == 1);
}

kernels::Matrix matrix(const Tensor& x) {
  const bool transposed = !is_major(x, -1, -2);
  const int inner = transposed ? -2 : -1, outer = transposed ? -1 : -2;
  return {span(x), transposed, std::max(x.stride(outer), x.size(inner)),
          x.dim() == 3 ? x.stride(0) : 0};
}

kernels::Gemm arguments(const Tensor& out, const Tensor& a, const Tensor& b, double alpha,
                        double beta) {
  return {.batch = out.dim() == 3 ? out.size(0) : 1,
          .m = out.size(-2),
          .n = out.size(-1),
          .k = a.size(-1),
          .a = matrix(a),
          .b = matrix(b),
          .c = matrix(out),
          .alpha = alpha,
          .beta = beta};
}

}  // namespace

Tensor blas_readable(const Tensor& x) {
  return is_major(x, -1, -2) || is_major(x, -2, -1) ? x : copy_of(x);
}

void gemm_into(const Tensor& out, const Tensor& a, const Tensor& b, double alpha, double beta) {
  if (out.numel() == 0) return;
  if (a.size(-1) == 0) {
    return beta == 0 ? map_into(out, Fn::copy, {0}) : map_into(out, Fn::mul, {out, beta});
  }
  const Tensor left = blas_readable(a), right = blas_readable(b);
  kernels::gemm(out.device(), arguments(out, left, right, alpha, beta));
}

void affine_into(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& bias,
                 const Tensor& addend, double alpha) {
  if (!bias.defined() && !addend.defined()) return gemm_into(out, a, b, alpha);
  if constexpr (runtime::built_with_cuda) {
    const auto suits = [&](const Tensor& x) {
      return !x.defined() || (x.dtype() == a.dtype() && x.is_contiguous() && x.numel() > 0);
    };
    if (out.device().is_cuda() && size_of(a.dtype()) == 2 && a.numel() > 0 && suits(out) &&
        suits(bias) && suits(addend)) {
      const Tensor left = blas_readable(a), right = blas_readable(b);
      if (kernels::gemm_with_epilogue(current_stream(out.device()),
                                      arguments(out, left, right, alpha, 0),
                                      {span(bias).data, span(addend).data}))
        return;
    }
  }
  if (bias.defined() && addend.defined()) {
    map_into(out, Fn::add, {addend, bias}, {1});
  } else {
    map_into(out, Fn::copy, {bias.defined() ? bias : addend});
  }
  gemm_into(out, a, b, alpha, 1);
}

Tensor sum_of_rows(const Tensor& x) {
  // One GEMM is quicker on a GPU than the chain of small reductions that sum_to() launches.
  if (x.device().is_cpu() || x.size(0) == 1) return sum_to(x, {x.size(1)});
  const Tensor total = empty({1, x.size(1)}, compute_dtype(x.dtype()), x.device());
  gemm_into(total, ones({1, x.size(0)}, x.dtype(), x.device()), x);
  return view(total, {x.size(1)});
}

Tensor workspace(Int rows, Int cols, DType dtype, Device device, Int unit) {
  return narrow(empty({rows, kernels::round_up(cols, unit)}, dtype, device), 1, 0, cols);
}

}  // namespace fusel
