#include <fusel/ops/detail/raw.h>
#include <fusel/ops/kernels/softmax.h>
#include <fusel/ops/softmax.h>

namespace fusel {
namespace {

using kernels::Form;

Tensor normalize(const char* op, Form form, const Tensor& input, int dim) {
  require_floating(op, input);
  dim = wrap_dim(op, dim, input);
  const bool reduces = form == Form::logsumexp;
  const Tensor x = packed(input);
  const Tensor y = empty(reduces ? x.shape().with(dim, 1) : x.shape(), x.dtype(), x.device());
  launch(x.device(), lane_grid(x, dim), kernels::Softmax{form, lanes(x, dim), lanes(y, dim)});
  // Where the output alone gives the gradient, the input can be freed.
  return record(op, y, {.inputs = {input}, .saved = {reduces ? x : y}}, [=](const Backward& pass) {
    const Tensor g = packed(pass.grad()), &saved = pass.saved(0), dx = empty_like(saved);
    launch(dx.device(), lane_grid(dx, dim),
           kernels::SoftmaxBackward{form, lanes(g, dim), lanes(saved, dim), lanes(dx, dim)});
    return Grads{dx};
  });
}

}  // namespace

Tensor softmax(const Tensor& x, int dim) { return normalize("softmax", Form::softmax, x, dim); }

Tensor log_softmax(const Tensor& x, int dim) {
  return normalize("log_softmax", Form::log_softmax, x, dim);
}

Tensor logsumexp(const Tensor& x, int dim, bool keepdim) {
  const Tensor y = normalize("logsumexp", Form::logsumexp, x, dim);
  return keepdim ? y : squeeze(y, dim);
}

}  // namespace fusel
