#pragma once

#include <fusel/tensor/tensor.h>

namespace fusel {

/// silu(gate) * up, where x is [..., 2 * n] with the gate first, as packed_linear() gives it. The
/// result is [..., n]. Saves x.
Tensor swiglu(const Tensor& x);

/// swiglu(packed_linear(x, {gate_weight, up_weight})). For bf16 on Hopper, the activation is in the
/// GEMM's epilogue.
Tensor linear_swiglu(const Tensor& x, const Tensor& gate_weight, const Tensor& up_weight);

}  // namespace fusel
