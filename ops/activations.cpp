#include <fusel/ops/activations.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/kernels/activations.h>
#include <fusel/ops/linear.h>
#include <fusel/ops/unary.h>

namespace fusel {
namespace {

using kernels::Fn;

/// Calls f with the activation's function as a template argument.
template <class F>
auto with_activation(Activation activation, F f) {
  switch (activation) {
    case Activation::gelu: return f.template operator()<Fn::gelu>();
    case Activation::gelu_tanh: return f.template operator()<Fn::gelu_tanh>();
    case Activation::relu: return f.template operator()<Fn::relu>();
    default: return f.template operator()<Fn::silu>();
  }
}

Tensor record_glu(const char* op, const Tensor& y, const Tensor& x, Activation activation) {
  const kernels::Grid grid = lane_grid(y, y.dim() - 1);
  return record(op, y, {.inputs = {x}, .saved = {x}}, [=](const Backward& pass) {
    const Tensor g = packed(pass.grad()), dx = empty_like(pass.saved(0));
    with_activation(activation, [&]<Fn f>() {
      launch(g.device(), grid,
             kernels::GluBackward<f>{span(pass.saved(0)), span(g), span(dx), grid.cols});
    });
    return Grads{dx};
  });
}

Tensor glu(const char* op, const Tensor& x, Activation activation) {
  require_floating(op, x);
  const int last = wrap_dim(op, -1, x);
  if (x.size(last) % 2 != 0) fail("{}: the last dimension of {} must be even", op, x.shape());
  const Tensor both = x.contiguous(),
               y = empty(x.shape().with(last, x.size(last) / 2), x.dtype(), x.device());
  with_activation(activation, [&]<Fn f>() {
    launch(x.device(), lane_grid(y, last), kernels::Glu<f>{span(both), span(y), y.size(last)});
  });
  return record_glu(op, y, both, activation);
}

bool suits_epilogue(const Tensor& x, const Tensor& gate, const Tensor& up) {
  const auto suits_tma = [&](const Tensor& t) {
    return t.device() == x.device() && t.dtype() == DType::bf16 && t.dim() > 1 && t.numel() > 0 &&
           t.is_contiguous() && t.size(-1) == x.size(-1) && t.size(-1) % 8 == 0 && is_aligned(t);
  };
  // Fewer rows would leave most of the GEMM's tiles idle.
  return runtime::hopper_kernels(x.device()) && suits_tma(x) && suits_tma(gate) && suits_tma(up) &&
         gate.dim() == 2 && gate.size(0) % 8 == 0 && x.numel() / x.size(-1) >= 256;
}

}  // namespace

Tensor activate(const Tensor& x, Activation activation) {
  if (activation == Activation::relu) return relu(x);
  if (activation == Activation::silu) return silu(x);
  return gelu(x, activation == Activation::gelu ? Gelu::exact : Gelu::tanh);
}

Tensor swiglu(const Tensor& x) { return glu("swiglu", x, Activation::silu); }

Tensor linear_glu(const Tensor& x, const Tensors& weights, const Tensors& biases,
                  Activation activation) {
  if (activation == Activation::silu && weights.size() == 2 && biases.empty())
    return linear_swiglu(x, weights[0], weights[1]);
  return glu("linear_glu", packed_linear(x, weights, biases), activation);
}

Tensor linear_swiglu(const Tensor& x, const Tensor& gate_weight, const Tensor& up_weight) {
  const char* op = "linear_swiglu";
  require_floating(op, x);
  require_floating(op, gate_weight, "gate_weight");
  require_shape(op, up_weight, "up_weight", gate_weight.shape());
  if (!suits_epilogue(x, gate_weight, up_weight))
    return swiglu(packed_linear(x, {gate_weight, up_weight}));

  const Int size = gate_weight.size(0);
  const auto rows_of = [&](Int width) {
    return empty(x.shape().with(x.dim() - 1, width), x.dtype(), x.device());
  };
  const bool differentiable = needs_grad(x) || needs_grad(gate_weight) || needs_grad(up_weight);
  Tensor y = rows_of(size), both = differentiable ? rows_of(2 * size) : Tensor{};
  if constexpr (runtime::built_with_cuda) {
    kernels::swiglu_gemm(current_stream(x.device()), {.x = span(x),
                                                      .gate = span(gate_weight),
                                                      .up = span(up_weight),
                                                      .both = span(both),
                                                      .out = span(y),
                                                      .rows = y.numel() / size,
                                                      .hidden_size = x.size(-1),
                                                      .size = size});
  }
  if (!differentiable) return y;
  return record_glu("swiglu", y, record_linear(op, both, x, {gate_weight, up_weight}),
                    Activation::silu);
}

}  // namespace fusel
