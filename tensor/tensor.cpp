#include <fusel/tensor/detail/check.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/tensor/memory.h>

#include <cstdio>

namespace fusel {

Storage::Storage(std::size_t bytes, Device device)
    : data(static_cast<std::byte*>(
          allocator(device).allocate(bytes, current_stream(device).handle()))),
      bytes(bytes),
      device(device),
      borrowed(false) {}

Storage::Storage(void* data, std::size_t bytes, Device device, std::shared_ptr<void> owner)
    : data(static_cast<std::byte*>(data)),
      bytes(bytes),
      device(device),
      owner(std::move(owner)),
      borrowed(true) {}

Storage::~Storage() {
  try {
    if (!borrowed) allocator(device).deallocate(data);
  } catch (const std::exception& error) {
    // Only a lost CUDA context gets here, and a destructor cannot throw.
    std::fprintf(stderr, "fusel: a tensor's memory could not be freed: %s\n", error.what());
  }
}

Tensor TensorImpl::make(TensorImpl impl) {
  Tensor tensor;
  tensor.impl_ = std::make_shared<TensorImpl>(std::move(impl));
  return tensor;
}

const std::shared_ptr<TensorImpl>& TensorImpl::of(const Tensor& tensor) {
  if (!tensor.defined()) fail("Tensor: this tensor is undefined");
  return tensor.impl_;
}

Tensor& Tensor::operator=(Tensor other) noexcept {
  if (impl_ && impl_->parameter && impl_ != other.impl_) impl_->parameter->handle_reassigned = true;
  impl_ = std::move(other.impl_);
  return *this;
}

const Shape& Tensor::shape() const { return impl(*this).shape; }
const Shape& Tensor::strides() const { return impl(*this).strides; }
Int Tensor::size(int dim) const { return shape()[wrap_dim("size", dim, *this)]; }
Int Tensor::stride(int dim) const { return strides()[wrap_dim("stride", dim, *this)]; }
Int Tensor::numel() const { return shape().numel(); }
DType Tensor::dtype() const { return impl(*this).dtype; }
Device Tensor::device() const { return impl(*this).storage->device; }
Tensor Tensor::detach() const { return alias(*this, shape(), strides()); }

bool Tensor::is_contiguous() const {
  const TensorImpl& self = impl(*this);
  Int step = 1;
  for (int d = dim() - 1; d >= 0; --d) {
    if (self.shape[d] != 1 && self.strides[d] != step) return numel() == 0;
    step *= self.shape[d];
  }
  return true;
}

void* Tensor::data_ptr() const {
  const TensorImpl& self = impl(*this);
  if (self.storage->surrendered) {
    fail("Tensor: these {} logits were given up to a loss; turn overwrite_logits off to reuse them",
         self.shape);
  }
  if (self.storage->data == nullptr) return nullptr;
  return self.storage->data + self.offset * size_of(self.dtype);
}

void Tensor::require_one_element() const {
  if (numel() != 1) fail("item: needs one element, but the shape is {}", shape());
}

void Tensor::require_host_memory(std::size_t element_bytes) const {
  require_memory({}, static_cast<double>(numel()) * static_cast<double>(element_bytes),
                 "to_vector: the result");
}

void Tensor::record_stream(Stream stream) const {
  if (stream.device() != device()) {
    fail("record_stream: the stream is of {} but the tensor is on {}", stream.device(), device());
  }
  const Storage& storage = *impl(*this).storage;
  if (!storage.borrowed) allocator(device()).record_stream(storage.data, stream.handle());
}

Tensor alias(const Tensor& x, const Shape& shape, const Shape& strides, Int offset) {
  const TensorImpl& base = impl(x);
  return TensorImpl::make({base.storage, shape, strides, base.offset + offset, base.dtype});
}

bool spans_storage(const Tensor& x) {
  const auto bytes = static_cast<std::size_t>(x.numel() * size_of(x.dtype()));
  return x.is_contiguous() && bytes == impl(x).storage->bytes;
}

bool is_exclusive(const Tensor& x) {
  const auto& self = TensorImpl::of(x);
  return self.use_count() == 1 && self->storage.use_count() == 1 && !self->storage->borrowed &&
         spans_storage(x);
}

Tensor take_storage(const Tensor& x) {
  Storage& from = *impl(x).storage;
  auto to = std::make_shared<Storage>(std::exchange(from.data, nullptr), from.bytes, from.device,
                                      std::move(from.owner));
  to->borrowed = from.borrowed;
  from.surrendered = true;
  ++from.version;
  Tensor result = x.detach();
  impl(result).storage = std::move(to);
  return result;
}

bool& grad_mode() {
  thread_local bool enabled = true;
  return enabled;
}

}  // namespace fusel
