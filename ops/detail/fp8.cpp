// y = (q(x) · q(W)ᵀ) · the scales of both + bias + residual. On Hopper cuBLASLt does all of that.

#include <fusel/ops/arithmetic.h>
#include <fusel/ops/detail/projection.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/kernels/fp8.h>
#include <fusel/ops/kernels/gemm.h>
#include <fusel/ops/linear.h>

namespace fusel {
namespace {

template <kernels::Fn gate>
Fp8Rows quantize(const Tensor& input) {
  const Tensor x = packed(input);
  const int last = x.dim() - 1;
  const Shape shape = x.shape().with(last, x.size(last) / (gate == kernels::Fn::copy ? 1 : 2));
  const Fp8Rows found{empty(shape, DType::boolean, x.device()),
                      empty(shape.without(last), DType::f32, x.device())};
  launch(x.device(), {found.scales.numel(), shape[last], DType::f32},
         kernels::QuantizeRows<gate>{span(x), data_of<std::uint8_t>(found.bytes),
                                     data_of<float>(found.scales)});
  return found;
}

}  // namespace

void require_fp8(Device device) {
  if (device.is_cpu() || runtime::gpu(device).capability >= 89) return;
  fail("FP8 needs a GPU of compute capability 8.9 or later, which {} is not",
       runtime::gpu(device).name);
}

Fp8Rows quantize_rows(const Units& x) {
  using kernels::Fn;
  if (x.values.defined()) return quantize<Fn::copy>(x.values);
  if (x.activation == Activation::silu) return quantize<Fn::silu>(x.both);
  if (x.activation == Activation::gelu_tanh) return quantize<Fn::gelu_tanh>(x.both);
  const Int size = x.both.size(-1) / 2;
  return quantize<Fn::copy>(activate(narrow(x.both, -1, 0, size), x.activation) *
                            narrow(x.both, -1, size, size));
}

Tensor from_e4m3(const Tensor& bytes) {
  Tensor y = empty(bytes.shape(), DType::f32, bytes.device());
  launch(y.device(), {1, y.numel(), y.dtype()},
         kernels::FromE4m3{data_of<std::uint8_t>(bytes), span(y)});
  return y;
}

Tensor project(const Units& units, const Fp8Rows& weight, const Tensor& bias,
               const Tensor& residual, double scale) {
  const Tensor& input = units.values.defined() ? units.values : units.both;
  if (needs_grad(input)) fail("a model in FP8 has no gradients");
  const Fp8Rows x = quantize_rows(units);
  const Shape shape = x.scales.shape().appending(weight.scales.numel());
  Tensor y;
  if constexpr (runtime::built_with_cuda) {
    const auto multiply = [&](DType dtype, const kernels::GemmEpilogue& epilogue) {
      y = empty(shape, dtype, input.device());
      const Int k = x.bytes.size(-1), n = y.size(-1);
      return kernels::gemm_with_epilogue(current_stream(y.device()),
                                         {1,
                                          x.scales.numel(),
                                          n,
                                          k,
                                          {span(x.bytes), false, k, 0},
                                          {span(weight.bytes), true, k, 0},
                                          {span(y), false, n, 0},
                                          epilogue.row_scales != nullptr ? scale : 1,
                                          0},
                                         epilogue);
    };
    const bool suits = input.dtype() == DType::bf16 && (scale == 1 || !bias.defined()) &&
                       (!residual.defined() || residual.is_contiguous());
    if (suits && runtime::hopper_kernels(input.device()) &&
        multiply(input.dtype(), {span(bias).data, span(residual).data, data_of<float>(x.scales),
                                 data_of<float>(weight.scales)}))
      return y;
    if (input.device().is_cuda() && !multiply(DType::f32, {})) y = {};
  }
  if (!y.defined()) y = linear(from_e4m3(x.bytes), from_e4m3(weight.bytes));
  y = y * unsqueeze(x.scales, -1) * weight.scales;
  y = (bias.defined() ? y + bias : y) * scale;
  return (residual.defined() ? y + residual : y).to(input.dtype());
}

}  // namespace fusel
