#include <fusel/autograd/record.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/kernels/norm.h>
#include <fusel/ops/norm.h>
#include <fusel/tensor/backend/launch.h>
#include <fusel/tensor/factories.h>

namespace fusel {
namespace {

Tensor checked_vector(const char* op, const Tensor& x, const Tensor& vector, const char* name) {
  if (!vector.defined()) return vector;
  require_floating(op, vector, name);
  require_same_device(op, x, "input", vector, name);
  require_shape(op, vector, name, {x.size(-1)});
  return packed(vector);
}

Tensor normalize(const char* op, const Tensor& input, const Tensor& weight, const Tensor& bias,
                 bool centred, double eps) {
  require_floating(op, input);
  if (!(eps >= 0)) fail("{}: eps must not be negative, but is {}", op, eps);
  const kernels::Grid grid = lane_grid(input, wrap_dim(op, -1, input));
  const Tensor w = checked_vector(op, input, weight, "weight");
  const Tensor b = checked_vector(op, input, bias, "bias");
  const Tensor x = packed(input), y = empty_like(x);
  launch(x.device(), grid, kernels::Norm{{span(x), span(w), centred, eps}, span(b), span(y)});

  const Recording recording{.inputs = {input, weight, bias}, .saved = {x, w}};
  return record(op, y, recording, [=](const Backward& pass) {
    const Tensor g = packed(pass.grad()), &x = pass.saved(0);
    const Tensor dx = pass.needs_grad(0) ? empty_like(x) : Tensor{};
    const Tensor terms = pass.needs_grad(1) ? empty(x.shape(), grid.compute, x.device()) : Tensor{};
    launch(x.device(), grid,
           kernels::NormBackward{
               {span(x), span(pass.saved(1)), centred, eps}, span(g), span(dx), span(terms)});
    return Grads{dx, pass.needs_grad(1) ? sum_to(terms, {grid.cols}) : Tensor{},
                 pass.needs_grad(2) ? sum_to(g, {grid.cols}) : Tensor{}};
  });
}

}  // namespace

Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, double eps) {
  return normalize("layer_norm", x, weight, bias, true, eps);
}

Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps) {
  return normalize("rms_norm", x, weight, {}, false, eps);
}

}  // namespace fusel
