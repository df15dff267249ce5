#include <fusel/autograd/grad_mode.h>
#include <fusel/autograd/gradcheck.h>
#include <fusel/tensor/detail/check.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/tensor/factories.h>

#include <cmath>

namespace fusel {
namespace {

using Function = std::function<Tensor(const std::vector<Tensor>&)>;
using Values = std::vector<double>;

bool is_checked(const Tensor& x) { return x.defined() && x.requires_grad(); }

/// Fresh for every call, since `fn` may consume them.
std::vector<Tensor> f64_copies(std::vector<Tensor> inputs) {
  for (Tensor& x : inputs) {
    if (!x.defined() || !is_floating(x.dtype())) continue;
    x = copy_of(x, DType::f64, x.device()).requires_grad_(x.requires_grad());
  }
  return inputs;
}

Tensor element(const Tensor& contiguous, std::int64_t i) { return alias(contiguous, {}, {}, i); }

Shape position(std::int64_t i, Shape shape) {
  for (int d = shape.size() - 1; d >= 0; --d) i /= std::exchange(shape[d], i % shape[d]);
  return shape;
}

/// Indexed by input, then output element, then input element.
std::vector<std::vector<Values>> analytic_jacobians(const Tensor& output,
                                                    const std::vector<Tensor>& leaves) {
  std::vector<std::vector<Values>> jacobians(leaves.size());
  for (std::int64_t o = 0; o < output.numel(); ++o) {
    const Tensor upstream = zeros_like(output);
    element(upstream, o).fill_(1);
    if (output.requires_grad()) output.backward(upstream, {.retain_graph = true});
    for (std::size_t i = 0; i < leaves.size(); ++i) {
      const Tensor& x = leaves[i];
      if (!is_checked(x)) continue;
      jacobians[i].push_back(x.grad().defined() ? x.grad().to_vector<double>() : Values(x.numel()));
      x.set_grad({});
    }
  }
  return jacobians;
}

Values nudged(const Function& fn, const std::vector<Tensor>& inputs, std::size_t i, std::int64_t e,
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
  const auto jacobians = analytic_jacobians(output, leaves);

  for (std::size_t i = 0; i < inputs.size(); ++i) {
    for (std::int64_t e = 0; is_checked(inputs[i]) && e < inputs[i].numel(); ++e) {
      const Values above = nudged(fn, inputs, i, e, options.eps);
      const Values below = nudged(fn, inputs, i, e, -options.eps);
      for (std::int64_t o = 0; o < output.numel(); ++o) {
        // An output that stays at an infinity has slope 0.
        const double numeric = above[o] == below[o] ? 0 : (above[o] - below[o]) / (2 * options.eps);
        const double analytic = jacobians[i][o][e];
        const double allowed = options.atol + options.rtol * std::abs(numeric);
        if (std::isfinite(numeric) && std::abs(analytic - numeric) <= allowed) continue;
        if (!options.raise_exception) return false;
        fail("gradcheck: input {}, element {}, output element {}: analytic {:.9g}, numeric {:.9g}",
             i, position(e, inputs[i].shape()), position(o, output.shape()), analytic, numeric);
      }
    }
  }
  return true;
}

}  // namespace fusel
