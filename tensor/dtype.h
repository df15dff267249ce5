#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <type_traits>

namespace fusel {

enum class DType : std::uint8_t { f64, f32, bf16, f16, i64, i32, boolean };

/// Bytes of one element.
constexpr int size_of(DType dtype) {
  constexpr unsigned digits = 0x1482248;  // from the right; a switch would branch in kernels
  return static_cast<int>(digits >> 4 * static_cast<int>(dtype) & 15);
}

constexpr bool is_floating(DType dtype) { return dtype <= DType::f16; }
constexpr bool is_integer(DType dtype) { return dtype == DType::i64 || dtype == DType::i32; }

/// The dtype in which arithmetic on `dtype` is done: f64, f32 or i64.
constexpr DType compute_dtype(DType dtype) {
  if (!is_floating(dtype)) return DType::i64;
  return dtype == DType::f64 ? DType::f64 : DType::f32;
}

/// The narrowest dtype that holds both; any float counts as wider than any integer.
constexpr DType promote(DType a, DType b) {
  if (a != b && size_of(a) == 2 && size_of(b) == 2) return DType::f32;
  return a < b ? a : b;
}

/// The dtype that stores a C++ type.
template <class T>
constexpr DType dtype_of() {
  if constexpr (std::is_same_v<T, bool>) {
    return DType::boolean;
  } else if constexpr (std::is_same_v<T, double> || std::is_same_v<T, float>) {
    return sizeof(T) == 8 ? DType::f64 : DType::f32;
  } else {
    static_assert(std::is_integral_v<T> && std::is_signed_v<T> && sizeof(T) >= 4,
                  "use double, float, std::int64_t, std::int32_t or bool");
    return sizeof(T) == 8 ? DType::i64 : DType::i32;
  }
}

std::string to_string(DType dtype);
std::ostream& operator<<(std::ostream& out, DType dtype);

}  // namespace fusel
