#pragma once

#include <fusel/tensor/tensor.h>

namespace fusel {

enum class Activation : std::uint8_t { gelu, gelu_tanh, relu, silu };

Tensor activate(const Tensor& x, Activation activation);

/// activate(gate) * up, where gate and up are the halves of packed_linear(x, weights, biases).
/// For bf16 on Hopper, SiLU and GELU's tanh form are in the GEMM's epilogue if there is no bias.
Tensor linear_glu(const Tensor& x, const std::vector<Tensor>& weights,
                  const std::vector<Tensor>& biases, Activation activation);

/// silu(gate) * up, where x is [..., 2 * n] with the gate first, as packed_linear() gives it. The
/// result is [..., n]. Saves x.
Tensor swiglu(const Tensor& x);

/// swiglu(packed_linear(x, {gate_weight, up_weight})), as linear_glu() computes it.
Tensor linear_swiglu(const Tensor& x, const Tensor& gate_weight, const Tensor& up_weight);

}  // namespace fusel
