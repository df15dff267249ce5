#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <string>
#include <vector>

namespace fusel {

inline constexpr int max_dims = 8;

/// Sizes or strides, one for each of at most `max_dims` dimensions.
class Shape {
 public:
  using value_type = std::int64_t;
  using const_iterator = const std::int64_t*;

  Shape() = default;
  Shape(const_iterator first, const_iterator last);
  Shape(std::initializer_list<std::int64_t> values) : Shape(values.begin(), values.end()) {}
  Shape(const std::vector<std::int64_t>& values)
      : Shape(values.data(), values.data() + values.size()) {}

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  std::int64_t operator[](int i) const { return values_[i]; }
  std::int64_t& operator[](int i) { return values_[i]; }
  const_iterator begin() const { return values_.data(); }
  const_iterator end() const { return values_.data() + size_; }

  /// The product of the sizes. Throws if one is negative or the product overflows.
  std::int64_t numel() const;

  /// Copies with entry `i` replaced, inserted or removed.
  Shape with(int i, std::int64_t value) const;
  Shape inserting(int i, std::int64_t value) const;
  Shape without(int i) const;
  Shape appending(std::int64_t value) const { return inserting(size_, value); }

  friend bool operator==(const Shape& a, const Shape& b) { return std::ranges::equal(a, b); }

 private:
  std::array<std::int64_t, max_dims> values_{};
  int size_ = 0;
};

/// The strides, in elements, of a row-major tensor.
Shape contiguous_strides(const Shape& shape);

std::string to_string(const Shape& shape);
std::ostream& operator<<(std::ostream& out, const Shape& shape);

}  // namespace fusel
