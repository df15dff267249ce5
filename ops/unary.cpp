#include <fusel/ops/detail/raw.h>
#include <fusel/ops/unary.h>

namespace fusel {
namespace {

/// An op is its function and its derivative, which takes the upstream gradient and one tensor.
struct Unary {
  const char* name;
  Fn fn, derivative;
  enum : std::uint8_t { input, output } saves;
  kernels::Parameters parameters{};
};

Tensor apply_to_any(const Unary& op, const Tensor& x) {
  require_defined(op.name, x);
  const Tensor y = map(op.name, x.dtype(), op.fn, {x}, op.parameters);
  return record(
      op.name, y, {.inputs = {x}, .saved = {op.saves == Unary::input ? x : y}},
      [op](const Backward& pass) {
        const Tensor& g = pass.grad();
        return Grads{map(op.name, g.dtype(), op.derivative, {g, pass.saved(0)}, op.parameters)};
      });
}

Tensor apply(const Unary& op, const Tensor& x) {
  require_floating(op.name, x);
  return apply_to_any(op, x);
}

}  // namespace

Tensor exp(const Tensor& x) { return apply({"exp", Fn::exp, Fn::mul, Unary::output}, x); }
Tensor sqrt(const Tensor& x) { return apply({"sqrt", Fn::sqrt, Fn::sqrt_grad, Unary::output}, x); }
Tensor tanh(const Tensor& x) { return apply({"tanh", Fn::tanh, Fn::tanh_grad, Unary::output}, x); }
Tensor log(const Tensor& x) { return apply({"log", Fn::log, Fn::div, Unary::input}, x); }
Tensor silu(const Tensor& x) { return apply({"silu", Fn::silu, Fn::silu_grad, Unary::input}, x); }
Tensor sin(const Tensor& x) { return apply({"sin", Fn::sin, Fn::sin_grad, Unary::input}, x); }
Tensor cos(const Tensor& x) { return apply({"cos", Fn::cos, Fn::cos_grad, Unary::input}, x); }

Tensor sigmoid(const Tensor& x) {
  return apply({"sigmoid", Fn::sigmoid, Fn::sigmoid_grad, Unary::output}, x);
}

Tensor abs(const Tensor& x) {
  return apply_to_any({"abs", Fn::abs, Fn::abs_grad, Unary::input}, x);
}

Tensor relu(const Tensor& x) {
  return apply_to_any({"relu", Fn::relu, Fn::relu_grad, Unary::output}, x);
}

Tensor gelu(const Tensor& x, Gelu form) {
  return form == Gelu::exact ? apply({"gelu", Fn::gelu, Fn::gelu_grad, Unary::input}, x)
                             : apply({"gelu", Fn::gelu_tanh, Fn::gelu_tanh_grad, Unary::input}, x);
}

Tensor clamp(const Tensor& x, std::optional<double> min, std::optional<double> max) {
  require_defined("clamp", x);
  const bool floating = is_floating(x.dtype());
  const double widest = floating ? kernels::infinity<double>() : std::nextafter(0x1p63, 0);
  const auto bound = [&](double value) {
    if (std::isnan(value) || (!floating && value != std::trunc(value))) {
      fail("clamp: {} is no bound for a tensor of {}", value, x.dtype());
    }
    return std::clamp(value, -widest, widest);
  };
  const kernels::Parameters bounds{bound(min.value_or(-widest)), bound(max.value_or(widest))};
  return apply_to_any({"clamp", Fn::clamp, Fn::clamp_grad, Unary::input, bounds}, x);
}

}  // namespace fusel
