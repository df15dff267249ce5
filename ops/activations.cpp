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
  return record(op, y, {.inputs = {x}, .saved = {x}}, [=](const Backward& pass) {
    const Tensor &both = pass.saved(0), g = packed(pass.grad()), dx = empty_like(both);
    const kernels::Grid grid = lane_grid(g, g.dim() - 1);
    with_activation(activation, [&]<Fn f>() {
      launch(g.device(), grid, kernels::GluBackward<f>{span(both), span(g), span(dx), grid.cols});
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

/// The weights must be the gate and the up projection, or one that has both.
bool suits_epilogue(const Tensor& x, const Tensors& weights) {
  const auto suits_tma = [&](const Tensor& t) {
    return t.defined() && t.device() == x.device() && t.dtype() == DType::bf16 && t.dim() > 1 &&
           t.numel() > 0 && t.is_contiguous() && t.size(-1) == x.size(-1) && t.size(-1) % 8 == 0 &&
           is_aligned(t);
  };
  // Fewer rows would leave most of the GEMM's tiles idle.
  return runtime::hopper_kernels(x.device()) && suits_tma(x) && x.numel() / x.size(-1) >= 1024 &&
         (weights.size() == 1 || weights.size() == 2) && std::ranges::all_of(weights, suits_tma) &&
         weights[0].dim() == 2 && weights[0].shape() == weights.back().shape() &&
         weights[0].size(0) * weights.size() % 16 == 0;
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
  const char* op = "linear_glu";
  require_floating(op, x);
  const bool gelu = activation == Activation::gelu_tanh;
  if ((!gelu && activation != Activation::silu) || !biases.empty() || !suits_epilogue(x, weights))
    return glu(op, packed_linear(x, weights, biases), activation);

  const Int size = weights[0].size(0) * std::ssize(weights) / 2;
  const auto rows_of = [&](Int width) {
    return empty(x.shape().with(x.dim() - 1, width), x.dtype(), x.device());
  };
  const bool differentiable = needs_grad(x) || std::ranges::any_of(weights, needs_grad);
  Tensor y = rows_of(size), both = differentiable ? rows_of(2 * size) : Tensor{};
  if constexpr (runtime::built_for_hopper) {
    kernels::glu_gemm(current_stream(x.device()),
                      {.x = span(x),
                       .gate = span(weights[0]),
                       .up = span(weights.back()).at(weights.back().numel() - size * x.size(-1)),
                       .both = span(both),
                       .out = span(y),
                       .rows = y.numel() / size,
                       .hidden_size = x.size(-1),
                       .size = size,
                       .gelu = gelu});
  }
  return differentiable ? record_glu(op, y, record_linear("glu_gemm", both, x, weights), activation)
                        : y;
}

Tensor linear_swiglu(const Tensor& x, const Tensor& gate_weight, const Tensor& up_weight) {
  require_floating("linear_swiglu", x);
  require_floating("linear_swiglu", gate_weight, "gate_weight");
  require_shape("linear_swiglu", up_weight, "up_weight", gate_weight.shape());
  return linear_glu(x, {gate_weight, up_weight}, {}, Activation::silu);
}

}  // namespace fusel
