#pragma once
// Elementwise ops of two or three operands, with NumPy's broadcasting and PyTorch's promotion: a
// number or a 0-dimensional tensor changes the dtype only from boolean to integer or to float.

#include <fusel/tensor/tensor.h>

namespace fusel {

Tensor operator+(const Operand& a, const Operand& b);
Tensor operator-(const Operand& a, const Operand& b);
Tensor operator-(const Tensor& x);
/// Saves each operand if the other needs a gradient.
Tensor operator*(const Operand& a, const Operand& b);
/// True division: integers give f32. Saves b, and a if b needs a gradient.
Tensor operator/(const Operand& a, const Operand& b);

/// A NaN wins; a tie splits the gradient. Both save their operands.
Tensor maximum(const Operand& a, const Operand& b);
Tensor minimum(const Operand& a, const Operand& b);
/// log(exp(a) + exp(b)), without overflow. Saves both.
Tensor logaddexp(const Operand& a, const Operand& b);
/// a where the boolean `condition` holds, else b. The other side has no effect, even if it is NaN.
Tensor where(const Tensor& condition, const Operand& a, const Operand& b);

// These give boolean tensors.
Tensor operator==(const Operand& a, const Operand& b);
Tensor operator!=(const Operand& a, const Operand& b);
Tensor operator<(const Operand& a, const Operand& b);
Tensor operator<=(const Operand& a, const Operand& b);
Tensor operator>(const Operand& a, const Operand& b);
Tensor operator>=(const Operand& a, const Operand& b);
Tensor logical_and(const Tensor& a, const Tensor& b);
Tensor logical_or(const Tensor& a, const Tensor& b);
Tensor logical_not(const Tensor& x);

}  // namespace fusel
