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
/// One of the two must be floating. Saves both.
Tensor pow(const Operand& base, const Operand& exponent);

/// These keep a's shape and dtype. If nothing needs a gradient, they write in place. Otherwise this
/// handle takes the result, with its history, and other handles keep the old values.
Tensor& operator+=(Tensor& a, const Operand& b);
Tensor& operator-=(Tensor& a, const Operand& b);
Tensor& operator*=(Tensor& a, const Operand& b);
Tensor& operator/=(Tensor& a, const Operand& b);
/// A constant handle or a temporary view can only be written in place.
Tensor operator+=(const Tensor& a, const Operand& b);
Tensor operator-=(const Tensor& a, const Operand& b);
Tensor operator*=(const Tensor& a, const Operand& b);
Tensor operator/=(const Tensor& a, const Operand& b);

/// A NaN wins; a tie splits the gradient. Both save their operands.
Tensor maximum(const Operand& a, const Operand& b);
Tensor minimum(const Operand& a, const Operand& b);
/// log(exp(a) + exp(b)), without overflow. Saves both.
Tensor logaddexp(const Operand& a, const Operand& b);
/// a where the boolean `condition` holds, else b. The other side has no effect, even if it is NaN.
Tensor where(const Tensor& condition, const Operand& a, const Operand& b);
/// x, with `value` where the boolean `mask` holds. The mask broadcasts to x's shape.
Tensor masked_fill(const Tensor& x, const Tensor& mask, const Operand& value);

/// Whether |a - b| <= atol + rtol * |b| everywhere. It waits for the device.
bool allclose(const Tensor& a, const Tensor& b, double rtol = 1e-5, double atol = 1e-8,
              bool equal_nan = false);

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
