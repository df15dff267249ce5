#pragma once
// The GEMMs of a decoder's layer, with what they take over from the ops around them.

#include <fusel/ops/activations.h>
#include <fusel/tensor/detail/fail.h>

namespace fusel {

/// The input of a projection. In FP8 it may be a gate's two halves, `both`, in place of `values`.
/// The kernel that quantizes it then applies the gate too.
struct Units {
  Tensor values{}, both{};
  Activation activation{};
};

/// residual + scale · packed_linear(x, weights, biases). The residual is optional.
Tensor project(const Tensor& x, const std::vector<Tensor>& weights,
               const std::vector<Tensor>& biases, const Tensor& residual, double scale);

/// Numbers in E4M3, times a scale for each row. No op takes E4M3, so its bytes are held as
/// booleans.
struct Fp8Rows {
  Tensor bytes, scales;  // [..., columns], and [...] in f32
};

/// Throws unless the device is the CPU, or a GPU with FP8.
void require_fp8(Device device);
/// Each row's largest magnitude becomes E4M3's.
Fp8Rows quantize_rows(const Units& x);
Tensor from_e4m3(const Tensor& bytes);
/// project() with x quantized too. Both sizes of the weight are multiples of 16. It has no
/// gradient.
Tensor project(const Units& x, const Fp8Rows& weight, const Tensor& bias, const Tensor& residual,
               double scale);

/// The weights of several maps, one below another. With `scales` they are the bytes of Fp8Rows.
struct StackedWeights {
  Tensor values, scales{};
};

/// addend + Σ weights[..., j] · down[e](swiglu(gate_up[e](x))), for the experts e = chosen[..., j].
/// It has no gradient.
Tensor add_experts(const Tensor& addend, const Tensor& x, const Tensor& chosen,
                   const Tensor& weights, const StackedWeights& gate_up,
                   const StackedWeights& down);

}  // namespace fusel
