#include <fusel/autograd/grad_mode.h>
#include <fusel/autograd/gradcheck.h>
#include <fusel/autograd/tape.h>
#include <fusel/tensor/detail/check.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/tensor/factories.h>

#include <cmath>

namespace fusel {
namespace {

using Function = std::function<Tensor(const std::vector<Tensor>&)>;
using Values = std::vector<double>;

bool is_checked(const Tensor& x) { return x.defined() && x.requires_grad(); }

/// Every call gets fresh copies, since `fn` may consume them.
std::vector<Tensor> f64_copies(std::vector<Tensor> inputs) {
  for (Tensor& x : inputs) {
    if (!x.defined() || !is_floating(x.dtype())) continue;
    x = copy_of(x, DType::f64, x.device()).requires_grad_(x.requires_grad());
  }
  return inputs;
}

Tensor element(const Tensor& contiguous, Int i) { return alias(contiguous, {}, {}, i); }

Shape position(Int i, Shape shape) {
  for (int d = shape.size() - 1; d >= 0; --d) i /= std::exchange(shape[d], i % shape[d]);
  return shape;
}

/// The gradient of output element `o` by `x`. It is undefined if the history does not reach x.
Tensor gradient_of(const Tensor& output, Int o, const Tensor& x) {
  if (!output.requires_grad() || !is_checked(x)) return {};
  const Tensor upstream = zeros_like(output);
  element(upstream, o).fill_(1);
  return grad(output, {x},
              {.grad_output = upstream, .retain_graph = true, .allow_unused = true})[0];
}

[[noreturn]] void refuse_unused(const std::string& cause) {
  fail(
      "gradcheck: {}, so nothing would be checked; compute the output from the function's "
      "argument, which holds copies of the inputs",
      cause);
}

Values nudged(const Function& fn, const std::vector<Tensor>& inputs, std::size_t i, Int e,
              double step) {
  const NoGrad no_grad;
  const std::vector<Tensor> copies = f64_copies(inputs);
  element(copies[i], e).add_(step);
  return fn(copies).to_vector<double>();
}

}  // namespace

bool gradcheck(const Function& fn, const std::vector<Tensor>& inputs,
               const GradcheckOptions& options) {
  if (std::ranges::none_of(inputs, is_checked)) {
    fail("gradcheck: no input requires a gradient; call requires_grad_() on those to check");
  }
  if (!(options.eps > 0)) fail("gradcheck: eps must be positive, but is {}", options.eps);
  const GradMode recording(true);
  const std::vector<Tensor> leaves = f64_copies(inputs);
  const Tensor output = fn(leaves);
  require_defined("gradcheck", output, "the output");
  if (output.dtype() != DType::f64) {
    fail("gradcheck: the output must be f64 for f64 inputs, but is {}", output.dtype());
  }
  if (output.numel() == 0) return true;

  bool depends = false;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!is_checked(inputs[i])) continue;
    const bool reached = gradient_of(output, 0, leaves[i]).defined();
    if (!reached && gradient_of(output, 0, inputs[i]).defined())
      refuse_unused(fmt::format("the function uses input {} itself", i));
    depends |= reached;
    std::vector<Values> jacobian;  // by output element, and then by the input's
    for (Int o = 0; o < output.numel(); ++o) {
      const Tensor row = gradient_of(output, o, leaves[i]);
      jacobian.push_back(row.defined() ? row.to_vector<double>() : Values(inputs[i].numel()));
    }
    for (Int e = 0; e < inputs[i].numel(); ++e) {
      const Values above = nudged(fn, inputs, i, e, options.eps);
      const Values below = nudged(fn, inputs, i, e, -options.eps);
      for (Int o = 0; o < output.numel(); ++o) {
        // An output that stays at an infinity has slope 0.
        const double numeric = above[o] == below[o] ? 0 : (above[o] - below[o]) / (2 * options.eps);
        const double analytic = jacobian[o][e];
        depends |= numeric != 0;
        const double allowed = options.atol + options.rtol * std::abs(numeric);
        if (std::isfinite(numeric) && std::abs(analytic - numeric) <= allowed) continue;
        if (!options.raise_exception) return false;
        fail("gradcheck: input {}, element {}, output element {}: analytic {:.9g}, numeric {:.9g}",
             i, position(e, inputs[i].shape()), position(o, output.shape()), analytic, numeric);
      }
    }
  }
  if (!depends) refuse_unused("the output depends on no given input");
  return true;
}

}  // namespace fusel
