#include <fusel/ops/copies.h>
#include <fusel/ops/detail/raw.h>

namespace fusel {
namespace {

// The tape converts each gradient back to its input's dtype and device.
Tensor copy(const char* op, const Tensor& x, DType dtype, Device device) {
  return record(op, copy_of(x, dtype, device), {.inputs = {x}},
                [](const Backward& pass) { return Grads{pass.grad()}; });
}

}  // namespace

Tensor Tensor::to(DType dtype) const {
  return dtype == this->dtype() ? *this : copy("to", *this, dtype, device());
}

Tensor Tensor::to(Device device) const {
  return device == this->device() ? *this : copy("to", *this, dtype(), device);
}

Tensor Tensor::contiguous() const { return is_contiguous() ? *this : clone(); }
Tensor Tensor::clone() const { return copy("clone", *this, dtype(), device()); }

Tensor cat(const Tensors& parts, int dim) {
  if (parts.empty()) fail("cat: the list of tensors is empty");
  const Tensor& first = parts.front();
  dim = wrap_dim("cat", dim, first);
  DType dtype = first.dtype();
  std::vector<Int> starts{0};
  for (const Tensor& part : parts) {
    require_same_device("cat", first, "the first tensor", part, "another");
    if (part.dim() != first.dim() || part.shape().without(dim) != first.shape().without(dim)) {
      fail("cat: shapes {} and {} differ outside dimension {}", first.shape(), part.shape(), dim);
    }
    dtype = promote(dtype, part.dtype());
    starts.push_back(starts.back() + part.size(dim));
  }
  const auto share = [dim, starts](const Tensor& whole, std::size_t i) {
    return narrow(whole, dim, starts[i], starts[i + 1] - starts[i]);
  };
  const Tensor y = empty(first.shape().with(dim, starts.back()), dtype, first.device());
  for (std::size_t i = 0; i < parts.size(); ++i) map_into(share(y, i), Fn::copy, {parts[i]});
  return record("cat", y, {.inputs = parts}, [share, count = parts.size()](const Backward& pass) {
    Grads grads(count);
    for (std::size_t i = 0; i < count; ++i) grads[i] = share(pass.grad(), i);
    return grads;
  });
}

Tensor stack(const Tensors& parts, int dim) {
  if (parts.empty()) fail("stack: the list of tensors is empty");
  Tensors layers;
  for (const Tensor& part : parts) {
    require_defined("stack", part);
    require_shape("stack", part, "a tensor", parts.front().shape());
    layers.push_back(unsqueeze(part, dim));
  }
  return cat(layers, dim);
}

}  // namespace fusel
