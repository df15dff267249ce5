#include <fusel/tensor/detail/fail.h>
#include <fusel/tensor/shape.h>

namespace fusel {
namespace {

void require_rank(Int rank) {
  if (rank > max_dims) fail("shape: {} dimensions, but at most {} are supported", rank, max_dims);
}

}  // namespace

Shape::Shape(const_iterator first, const_iterator last) : size_(static_cast<int>(last - first)) {
  require_rank(last - first);
  std::copy(first, last, values_.begin());
}

Int Shape::numel() const {
  // Counting a 0 as 1, and leaving room for 8 bytes an element, keeps strides and offsets safe too.
  constexpr Int limit = Int{1} << 59;
  Int product = 1;
  bool none = false;
  for (const Int size : *this) {
    if (size < 0) fail("shape: {} has a negative size", *this);
    none |= size == 0;
    if (__builtin_mul_overflow(product, std::max<Int>(size, 1), &product) || product > limit) {
      fail("shape: the product of the sizes {} overflows", *this);
    }
  }
  return none ? 0 : product;
}

Shape Shape::with(int i, Int value) const {
  Shape result = *this;
  result[i] = value;
  return result;
}

Shape Shape::inserting(int i, Int value) const {
  require_rank(size_ + 1);
  Shape result = *this;
  for (int d = result.size_++; d > i; --d) result[d] = values_[d - 1];
  result[i] = value;
  return result;
}

Shape Shape::without(int i) const {
  Shape result = *this;
  --result.size_;
  for (int d = i; d < result.size_; ++d) result[d] = values_[d + 1];
  return result;
}

Shape contiguous_strides(const Shape& shape) {
  Shape strides = shape;
  Int step = 1;
  for (int d = shape.size() - 1; d >= 0; --d) {
    strides[d] = step;
    step *= std::max<Int>(shape[d], 1);
  }
  return strides;
}

}  // namespace fusel
