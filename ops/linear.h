#pragma once
// Operands share a floating dtype. GEMMs accumulate in at least f32, and f32 never uses TF32.
// Each operand is saved if the other needs a gradient.

#include <fusel/tensor/tensor.h>

#include <optional>

namespace fusel {

/// x · weightᵀ + bias: [..., in] with [out, in] and [out] gives [..., out]. 16-bit inputs with
/// `dtype` f32 give an output that was never rounded to 16 bits.
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
              std::optional<DType> dtype = {});

/// residual + linear(x, weight, bias), with the sum in the GEMM's epilogue. `residual` has the
/// result's shape and dtype.
Tensor add_linear(const Tensor& residual, const Tensor& x, const Tensor& weight,
                  const Tensor& bias = {});

/// linear() of each weight, side by side in the last dimension, as one GEMM. There is a bias for
/// each weight, or none at all. Weights that lie end to end in one tensor are not copied.
Tensor packed_linear(const Tensor& x, const std::vector<Tensor>& weights,
                     const std::vector<Tensor>& biases = {});

/// NumPy's matmul: [..., m, k] with [..., k, n] gives [..., m, n], and the leading dimensions
/// broadcast. A vector counts as one row on the left, and as one column on the right.
Tensor matmul(const Tensor& a, const Tensor& b);

}  // namespace fusel
