// Copies between dtypes, layouts and devices, and writes in place.

#include <fusel/tensor/backend/runtime.h>
#include <fusel/tensor/detail/check.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/tensor/detail/map.h>
#include <fusel/tensor/factories.h>

namespace fusel {
namespace {

/// Moves the bytes of one contiguous tensor to another of its shape and dtype.
void transfer(const Tensor& to, const Tensor& from) {
  const Stream stream = current_stream(from.device().is_cuda() ? from.device() : to.device());
  if (from.device().is_cuda() && to.device().is_cuda()) stream.wait(current_stream(to.device()));
  if (to.numel() > 0) {
    runtime::copy(stream, to.data_ptr(), from.data_ptr(), to.numel() * size_of(to.dtype()));
  }
  if (from.device().is_cuda()) stream.synchronize();
}

void assign(const Tensor& to, const Tensor& from) {
  if (to.device() == from.device()) return map_into(to, Fn::copy, {from});
  const Tensor source =
      from.dtype() == to.dtype() ? packed(from) : copy_of(from, to.dtype(), from.device());
  if (to.is_contiguous() && to.shape() == source.shape()) return transfer(to, source);
  const Tensor arrived = empty(source.shape(), to.dtype(), to.device());
  transfer(arrived, source);
  map_into(to, Fn::copy, {arrived});
}

/// Checks a write to `self`, counts it, and returns `source` in a form that it cannot disturb.
Operand begin_write(const char* op, const Tensor& self, const Operand& source) {
  require_defined(op, self);
  const Tensor& other = source.tensor();
  if (grad_mode() && (impl(self).requires_grad || (other.defined() && impl(other).requires_grad))) {
    fail("{}: a write in place has no gradient; use NoGrad or detach()", op);
  }
  for (int d = 0; d < self.dim(); ++d) {
    if (self.size(d) > 1 && self.stride(d) == 0) {
      fail("{}: the elements of an expanded tensor share memory; clone() it first", op);
    }
  }
  if (!source.is_number()) {
    require_defined(op, other, "the source");
    if (broadcast_shapes(op, self.shape(), other.shape()) != self.shape()) {
      fail("{}: cannot write shape {} into shape {}", op, other.shape(), self.shape());
    }
  }
  ++impl(self).storage->version;
  const bool may_overlap = other.defined() && impl(other).storage == impl(self).storage;
  return may_overlap ? copy_of(other) : source;
}

Tensor update(const char* op, Fn fn, const Tensor& self, const Operand& other, double alpha) {
  require_defined(op, self);
  if (!other.is_number()) require_same_device(op, self, "self", other.tensor(), "other");
  const bool fractional = is_floating(other.dtype()) || alpha != std::trunc(alpha);
  if (fractional && !is_floating(self.dtype())) {
    fail("{}: a floating result cannot be stored in a tensor of {}", op, self.dtype());
  }
  map_into(self, fn, {self, begin_write(op, self, other)}, {alpha});
  return self;
}

}  // namespace

Tensor copy_of(const Tensor& x, DType dtype, Device device) {
  Tensor result = empty(x.shape(), dtype, device);
  assign(result, x);
  return result;
}

void Tensor::read(void* values, DType dtype) const {
  assign(from_blob(values, shape(), dtype), *this);
}

Tensor Tensor::copy_(const Tensor& source) const {
  assign(*this, begin_write("copy_", *this, source).tensor());
  return *this;
}

Tensor Tensor::fill_(double value) const {
  map_into(*this, Fn::copy, {begin_write("fill_", *this, value)});
  return *this;
}

Tensor Tensor::add_(const Operand& other, double alpha) const {
  return update("add_", Fn::add, *this, other, alpha);
}

Tensor Tensor::mul_(const Operand& other) const { return update("mul_", Fn::mul, *this, other, 1); }

}  // namespace fusel
