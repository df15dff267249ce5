#pragma once
// Every elementwise function and its derivative.

#include <fusel/tensor/backend/math.h>

#include <type_traits>

namespace fusel::kernels {

// clang-format off
enum class Fn : std::uint8_t {
  copy, add, mul, where, maximum, minimum, clamp, clamp_grad, abs, abs_grad, relu, relu_grad,
  equal, not_equal, less, less_equal, logical_and, logical_or,
  // For floats only.
  div, div_grad, exp, log, sqrt, sqrt_grad, logaddexp, logaddexp_grad, tanh, tanh_grad,
  gelu, gelu_grad, gelu_tanh, gelu_tanh_grad, silu, silu_grad, sigmoid, sigmoid_grad,
  // For floats only, and costly.
  sin, sin_grad, cos, cos_grad, pow, pow_base_grad, pow_exponent_grad,
};
// clang-format on

struct Parameters {
  double a = 0, b = 0;
};

template <class T>
FUSEL_HD T sigmoid(T x) {
  return fast_divide<T>(1, 1 + fast_exp(-x));
}

template <class T>
FUSEL_HD T normal_cdf(T x) {
  return std::erfc(x * T(-0.70710678118654752)) / 2;
}

// GPT-2's approximation of the normal distribution, (1 + tanh(u / 2)) / 2, is sigmoid(u).
template <class T>
FUSEL_HD T cubic(T x, T factor) {
  return T(1.5957691216057308) * x * (1 + factor * T(0.044715) * x * x);
}

/// Calls `apply` with the function, which takes up to three operands. In a derivative, g is the
/// upstream gradient, x the input and y the output.
template <class T, class Apply>
FUSEL_HD void with_float_function(Fn fn, Apply apply) {
  // Each value is exact where the library's own is cheap, and vectorises where it is not.
#ifdef __CUDA_ARCH__
  const auto exp = [](T x) { return std::exp(x); };
  const auto log = [](T x) { return std::log(x); };
#else
  const auto exp = [](T x) { return fast_exp(x); };
  const auto log = [](T x) { return fast_log(x); };
#endif
  switch (fn) {
    case Fn::div: return apply([](T a, T b) { return a / b; });
    case Fn::div_grad: return apply([](T g, T a, T b) { return -g * (a / b) / b; });
    case Fn::exp: return apply(exp);
    case Fn::log: return apply(log);
    case Fn::sqrt: return apply([](T x) { return std::sqrt(x); });
    case Fn::sqrt_grad: return apply([](T g, T y) { return g / (2 * y); });
    case Fn::logaddexp: return apply([](T a, T b) { return log_add_exp(a, b); });
    case Fn::logaddexp_grad:
      return apply([](T g, T x, T other) { return g * sigmoid(x == other ? 0 : x - other); });
    case Fn::tanh: return apply([](T x) { return fast_tanh(x); });
    case Fn::tanh_grad: return apply([](T g, T y) { return g * (1 - y) * (1 + y); });
    case Fn::gelu: return apply([](T x) { return x * normal_cdf(x); });
    case Fn::gelu_grad:
      return apply([](T g, T x) {
        return g * (normal_cdf(x) + x * T(0.3989422804014327) * fast_exp(-x * x / 2));
      });
    case Fn::gelu_tanh: return apply([](T x) { return x * sigmoid(cubic(x, T(1))); });
    case Fn::gelu_tanh_grad:
      return apply([](T g, T x) {
        const T s = sigmoid(cubic(x, T(1)));
        return g * s * (1 + (1 - s) * cubic(x, T(3)));
      });
    case Fn::silu: return apply([](T x) { return x * sigmoid(x); });
    case Fn::silu_grad:
      return apply([](T g, T x) { return g * sigmoid(x) * (1 + x * (1 - sigmoid(x))); });
    case Fn::sigmoid: return apply([](T x) { return sigmoid(x); });
    case Fn::sigmoid_grad: return apply([](T g, T y) { return g * y * (1 - y); });
    default: return;
  }
}

constexpr bool is_costly(Fn fn) { return fn >= Fn::sin; }

template <class T, class Apply>
FUSEL_HD void with_costly_function(Fn fn, Apply apply) {
  const auto pow = [](T a, T b) { return b == 2 ? a * a : b == 1 ? a : std::pow(a, b); };
  switch (fn) {
    case Fn::sin: return apply([](T x) { return std::sin(x); });
    case Fn::sin_grad: return apply([](T g, T x) { return g * std::cos(x); });
    case Fn::cos: return apply([](T x) { return std::cos(x); });
    case Fn::cos_grad: return apply([](T g, T x) { return -g * std::sin(x); });
    case Fn::pow: return apply(pow);
    case Fn::pow_base_grad:
      return apply([pow](T g, T a, T b) { return b == 0 ? 0 : g * b * pow(a, b - 1); });
    case Fn::pow_exponent_grad:
      return apply(
          [pow](T g, T a, T b) { return a == 0 && b >= 0 ? 0 : g * pow(a, b) * std::log(a); });
    default: return;
  }
}

template <class T, class Apply>
FUSEL_HD void with_function(Fn fn, Parameters parameters, Apply apply) {
  const auto p = static_cast<T>(parameters.a), q = static_cast<T>(parameters.b);
  switch (fn) {
    case Fn::copy: return apply([](T x) { return x; });
    case Fn::add: return apply([p](T a, T b) { return a + p * b; });
    case Fn::mul: return apply([](T a, T b) { return a * b; });
    case Fn::where: return apply([](T pick, T a, T b) { return pick != 0 ? a : b; });
    case Fn::maximum: return apply([](T a, T b) { return a < b || b != b ? b : a; });
    case Fn::minimum: return apply([](T a, T b) { return b < a || b != b ? b : a; });
    case Fn::clamp:
      return apply([p, q](T x) {
        const T raised = x < p ? p : x;
        return raised > q ? q : raised;
      });
    case Fn::clamp_grad: return apply([p, q](T g, T x) { return p <= x && x <= q ? g : 0; });
    case Fn::abs: return apply([](T x) { return std::abs(x); });
    case Fn::abs_grad: return apply([](T g, T x) { return g * (T(x > 0) - T(x < 0)); });
    case Fn::relu: return apply([](T x) { return x < 0 ? 0 : x; });
    case Fn::relu_grad: return apply([](T g, T y) { return y <= 0 ? 0 : g; });
    case Fn::equal: return apply([](T a, T b) { return T(a == b); });
    case Fn::not_equal: return apply([](T a, T b) { return T(a != b); });
    case Fn::less: return apply([](T a, T b) { return T(a < b); });
    case Fn::less_equal: return apply([](T a, T b) { return T(a <= b); });
    case Fn::logical_and: return apply([](T a, T b) { return T(a != 0 && b != 0); });
    case Fn::logical_or: return apply([](T a, T b) { return T(a != 0 || b != 0); });
    default:
      if constexpr (std::is_floating_point_v<T>) with_float_function<T>(fn, apply);
  }
}

/// An activation's derivative is the next in the list.
FUSEL_HD constexpr Fn derivative_of(Fn fn) { return Fn(static_cast<int>(fn) + 1); }

/// One function that is known at compile time, for use inside another kernel.
template <Fn fn, class T, class... More>
FUSEL_HD T call(T x, More... more) {
  T y{};
  with_function<T>(fn, {}, [&]<class F>(F f) {
    if constexpr (std::is_invocable_v<F, T, More...>) y = f(x, more...);
  });
  return y;
}

}  // namespace fusel::kernels
