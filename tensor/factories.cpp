#include <fusel/tensor/backend/launch.h>
#include <fusel/tensor/detail/fail.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/tensor/factories.h>
#include <fusel/tensor/kernels/generate.h>

#include <cstring>
#include <utility>

namespace fusel {

Tensor empty(const Shape& shape, DType dtype, Device device) {
  auto storage = std::make_shared<Storage>(shape.numel() * size_of(dtype), device);
  return TensorImpl::make({std::move(storage), shape, contiguous_strides(shape), 0, dtype});
}

Tensor full(const Shape& shape, double value, DType dtype, Device device) {
  return empty(shape, dtype, device).fill_(value);
}

Tensor zeros(const Shape& shape, DType dtype, Device device) {
  return full(shape, 0, dtype, device);
}

Tensor ones(const Shape& shape, DType dtype, Device device) {
  return full(shape, 1, dtype, device);
}

Tensor arange(Int count, DType dtype, Device device) {
  Tensor result = empty({count}, dtype, device);
  launch(device, {1, count, DType::i64}, kernels::Arange{.out = {result.data_ptr(), dtype}});
  return result;
}

Tensor empty_like(const Tensor& x) { return empty(x.shape(), x.dtype(), x.device()); }
Tensor full_like(const Tensor& x, double value) { return empty_like(x).fill_(value); }
Tensor zeros_like(const Tensor& x) { return full_like(x, 0); }
Tensor ones_like(const Tensor& x) { return full_like(x, 1); }

Tensor from_blob(void* data, const Shape& shape, DType dtype, const BlobOptions& options) {
  const bool any = shape.numel() > 0;
  if (any && data == nullptr) fail("from_blob: the data of shape {} is null", shape);
  if (reinterpret_cast<std::uintptr_t>(data) % size_of(dtype) != 0) {
    fail("from_blob: {} is not aligned for {}", data, dtype);
  }
  const Shape strides = options.strides.value_or(contiguous_strides(shape));
  if (strides.size() != shape.size() ||
      std::ranges::any_of(strides, [](auto s) { return s < 0; })) {
    fail("from_blob: shape {} cannot have strides {}", shape, strides);
  }
  Int extent = any ? 1 : 0;
  for (int d = 0; any && d < shape.size(); ++d) extent += (shape[d] - 1) * strides[d];
  auto storage =
      std::make_shared<Storage>(data, extent * size_of(dtype), options.device, options.owner);
  return TensorImpl::make({std::move(storage), shape, strides, 0, dtype});
}

Tensor from_array(const void* values, std::size_t count, const Shape& shape, DType dtype) {
  if (std::cmp_not_equal(count, shape.numel())) {
    fail("from_vector: {} values, but shape {} has {} elements", count, shape, shape.numel());
  }
  Tensor result = empty(shape, dtype);
  if (count > 0) std::memcpy(result.data_ptr(), values, count * size_of(dtype));
  return result;
}

}  // namespace fusel
