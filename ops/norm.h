#pragma once
// Both normalise the last dimension, in at least f32, and save x, `weight` and two numbers a row.
// `weight` and `bias` are optional, of that dimension's size.

#include <fusel/tensor/tensor.h>

namespace fusel {

/// (x - mean) / sqrt(variance + eps) * weight + bias.
Tensor layer_norm(const Tensor& x, const Tensor& weight = {}, const Tensor& bias = {},
                  double eps = 1e-5);
/// x / sqrt(mean(x²) + eps) * weight.
Tensor rms_norm(const Tensor& x, const Tensor& weight = {}, double eps = 1e-6);

struct RmsNormOptions {
  double eps = 1e-6;
  double offset = 0;  ///< added to the weight in at least f32; Gemma's is 1
  Tensor residual{};  ///< added to the result, whose shape and dtype it has
};
Tensor rms_norm(const Tensor& x, const Tensor& weight, const RmsNormOptions& options);

}  // namespace fusel
