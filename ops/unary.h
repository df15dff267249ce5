#pragma once
// Elementwise functions of one tensor. All but abs, clamp and relu need a floating input.

#include <fusel/tensor/tensor.h>

#include <optional>

namespace fusel {

// These save their output.
Tensor exp(const Tensor& x);
Tensor sqrt(const Tensor& x);
Tensor tanh(const Tensor& x);
Tensor sigmoid(const Tensor& x);
Tensor relu(const Tensor& x);

// These save their input.
Tensor log(const Tensor& x);
Tensor sin(const Tensor& x);
Tensor cos(const Tensor& x);
Tensor abs(const Tensor& x);
/// The gradient passes where min <= x <= max. An integer input needs whole bounds.
Tensor clamp(const Tensor& x, std::optional<double> min, std::optional<double> max = {});
/// x * sigmoid(x).
Tensor silu(const Tensor& x);

enum class Gelu : std::uint8_t { exact, tanh };
/// x times the normal distribution function of x, or GPT-2's approximation of that.
Tensor gelu(const Tensor& x, Gelu form = Gelu::exact);

}  // namespace fusel
