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

/// NumPy's matmul: [..., m, k] with [..., k, n] gives [..., m, n], and the leading dimensions
/// broadcast. A vector counts as one row on the left, and as one column on the right.
Tensor matmul(const Tensor& a, const Tensor& b);

}  // namespace fusel
