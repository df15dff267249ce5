#include <fusel/ops/detail/raw.h>
#include <fusel/ops/kernels/norm.h>
#include <fusel/ops/norm.h>

namespace fusel {
namespace {

Tensor checked_vector(const char* op, const Tensor& x, const Tensor& vector, const char* name) {
  if (!vector.defined()) return vector;
  require_floating(op, vector, name);
  require_same_device(op, x, "input", vector, name);
  require_shape(op, vector, name, {x.size(-1)});
  return packed(vector);
}

template <class Kernel>
void launch_norm(Device device, kernels::Grid grid, const Kernel& kernel) {
  if constexpr (runtime::built_with_cuda) {
    if (device.is_cuda() && kernels::launch_in_registers(current_stream(device), grid, kernel))
      return;
  }
  launch(device, grid, kernel);
}

Grads normalize_backward(const Backward& pass, kernels::Grid grid, bool centred, double offset) {
  const Tensor g = packed(pass.grad()), &x = pass.saved(0);
  // This many slabs fill a large GPU, and their sums still fit its L2 cache.
  constexpr Int most_slabs = 1024;
  const Int depth = std::max<Int>(1, kernels::ceil_div(grid.rows, most_slabs));
  const kernels::Grid slabs{kernels::ceil_div(grid.rows, depth), grid.cols, grid.compute};
  const Tensor sums =
      pass.needs_grad(1) ? empty({slabs.rows, grid.cols}, grid.compute, x.device()) : Tensor{};
  const auto run = [&](const Tensor& dx, bool adds) {
    launch_norm(
        x.device(), slabs,
        kernels::NormBackward{{span(x), span(pass.saved(1)), span(pass.saved(2)), centred, offset},
                              span(g),
                              span(dx),
                              span(sums),
                              adds,
                              grid.rows,
                              depth});
    return true;
  };
  Grads grads(3);
  if (!pass.add_in_place(0, [&](const Tensor& sum) { return run(sum, true); })) {
    if (pass.needs_grad(0)) grads[0] = empty_like(x);
    run(grads[0], false);
  }
  if (pass.needs_grad(1)) grads[1] = sum_of_rows(sums);
  if (pass.needs_grad(2)) grads[2] = centred ? sum_of_rows(view(g, {grid.rows, grid.cols})) : g;
  return grads;
}

/// The addend is a bias if the norm is centred, and else a residual.
Tensor normalize(const char* op, const Tensor& input, const Tensor& weight, const Tensor& addend,
                 bool centred, double eps, double offset) {
  require_floating(op, input);
  if (!(eps >= 0)) fail("{}: eps must not be negative, but is {}", op, eps);
  const kernels::Grid grid = lane_grid(input, wrap_dim(op, -1, input));
  const Tensor w = checked_vector(op, input, weight, "weight");
  if (addend.defined() && !centred) {
    require_alike(op, input, "input", addend, "residual");
    require_shape(op, addend, "residual", input.shape());
  }
  const Tensor b = !addend.defined() ? addend
                   : centred         ? checked_vector(op, input, addend, "bias")
                                     : packed(addend);
  const Tensor x = packed(input), y = empty_like(x);
  const bool recorded = needs_grad(input) || needs_grad(weight) || needs_grad(addend);
  const Tensor moments = recorded ? empty({grid.rows, 2}, grid.compute, x.device()) : Tensor{};
  launch_norm(
      x.device(), grid,
      kernels::Norm{{span(x), span(w), span(moments), centred, offset}, span(b), span(y), eps});
  return record(
      op, y, {.inputs = {input, weight, addend}, .saved = {x, w, moments}},
      [=](const Backward& pass) { return normalize_backward(pass, grid, centred, offset); });
}

}  // namespace

Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, double eps) {
  return normalize("layer_norm", x, weight, bias, true, eps, 0);
}

Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps) {
  return normalize("rms_norm", x, weight, {}, false, eps, 0);
}

Tensor rms_norm(const Tensor& x, const Tensor& weight, const RmsNormOptions& o) {
  return normalize("rms_norm", x, weight, o.residual, false, o.eps, o.offset);
}

}  // namespace fusel
