#include <fusel/nn/optim/buckets.h>
#include <fusel/nn/optim/shared.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/copies.h>
#include <fusel/ops/reduce.h>
#include <fusel/ops/unary.h>

namespace fusel::nn {
namespace {

Tensor joint_sum_of_squares(const std::vector<Tensor>& tensors) {
  const Device home = tensors[0].device();
  std::vector<Tensor> sums;
  in_lists(
      tensors, [&](std::size_t i) { return span(tensors[i]); },
      [&](const auto& list, kernels::Grid grid, Device device) {
        const Tensor own = empty({grid.rows}, grid.compute, device);
        launch(device, grid, kernels::SumSquares{list, span(own)});
        sums.push_back(own.to(home));
      });
  return sum(cat(sums, 0));
}

}  // namespace

Clipping clipping(const char* op, const std::vector<Tensor>& parameters, double max_norm,
                  const Buckets* buckets) {
  if (!(max_norm > 0)) fail("{}: max_norm must be positive, but is {}", op, max_norm);
  std::vector<Tensor> grads;
  for (const Tensor& parameter : parameters) {
    require_defined(op, parameter, "a parameter");
    if (parameter.grad().defined()) grads.push_back(parameter.grad());
  }
  if (grads.empty() && buckets == nullptr) return {zeros({}), {}};
  Tensor squares = grads.empty() ? Tensor{} : joint_sum_of_squares(grads);
  if (buckets != nullptr) squares = buckets->sum_over_ranks(squares);
  const Tensor norm = sqrt(squares);
  return {norm, minimum(max_norm / (norm + 1e-6), 1)};
}

void scale_grad(const Tensor& parameter, const Tensor& factor) {
  const Tensor grad = parameter.grad();
  if (grad.defined() && factor.defined()) grad.mul_(factor.to(grad.device()));
}

Tensor clip_grad_norm_(const std::vector<Tensor>& parameters, double max_norm) {
  const auto [norm, factor] = clipping("clip_grad_norm_", parameters, max_norm);
  for (const Tensor& parameter : parameters) scale_grad(parameter, factor);
  return norm;
}

}  // namespace fusel::nn
