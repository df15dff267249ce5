#pragma once

#include <fusel/tensor/tensor.h>

#include <optional>

namespace fusel {

/// A contiguous tensor whose elements are not set.
Tensor empty(const Shape& shape, DType dtype = DType::f32, Device device = {});
Tensor full(const Shape& shape, double value, DType dtype = DType::f32, Device device = {});
Tensor zeros(const Shape& shape, DType dtype = DType::f32, Device device = {});
Tensor ones(const Shape& shape, DType dtype = DType::f32, Device device = {});
/// 0, 1, ..., count - 1.
Tensor arange(std::int64_t count, DType dtype = DType::i64, Device device = {});

// Contiguous, with x's shape, dtype and device.
Tensor empty_like(const Tensor& x);
Tensor full_like(const Tensor& x, double value);
Tensor zeros_like(const Tensor& x);
Tensor ones_like(const Tensor& x);

struct BlobOptions {
  Device device{};
  std::optional<Shape> strides{};  ///< in elements, not negative; row-major if unset
  std::shared_ptr<void> owner{};   ///< held until the last view is gone
};

/// A view of memory that fusel does not own.
Tensor from_blob(void* data, const Shape& shape, DType dtype, const BlobOptions& options = {});

/// A CPU tensor with a copy of `count` elements of `dtype`, which must fill `shape`.
Tensor from_array(const void* values, std::size_t count, const Shape& shape, DType dtype);

/// A CPU tensor of the vector's dtype, with a copy of its values in row-major order.
template <class T>
Tensor from_vector(const std::vector<T>& values, const Shape& shape) {
  if constexpr (std::is_same_v<T, bool>) {
    const std::vector<char> bytes(values.begin(), values.end());
    return from_array(bytes.data(), bytes.size(), shape, DType::boolean);
  } else {
    return from_array(values.data(), values.size(), shape, dtype_of<T>());
  }
}

template <class T>
Tensor from_vector(const std::vector<T>& values) {
  return from_vector(values, {static_cast<std::int64_t>(values.size())});
}

}  // namespace fusel
