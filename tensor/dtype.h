#pragma once

#include <array>
#include <cstdint>
#include <iosfwd>
#include <string>
#include <type_traits>

namespace fusel {

enum class DType : std::uint8_t { f64, f32, bf16, f16, i64, i32, boolean };

struct DTypeTraits {
  DType dtype;
  int size;    ///< in bytes
  int digits;  ///< the bits of a float's significand, or else 0
  const char *name, *safetensors_name, *torch_name;
};

/// In the order of DType.
inline constexpr auto dtype_table =
    std::to_array<DTypeTraits>({{DType::f64, 8, 53, "f64", "F64", "float64"},
                                {DType::f32, 4, 24, "f32", "F32", "float32"},
                                {DType::bf16, 2, 8, "bf16", "BF16", "bfloat16"},
                                {DType::f16, 2, 11, "f16", "F16", "float16"},
                                {DType::i64, 8, 0, "i64", "I64", "int64"},
                                {DType::i32, 4, 0, "i32", "I32", "int32"},
                                {DType::boolean, 1, 0, "boolean", "BOOL", "bool"}});

inline const DTypeTraits& traits_of(DType dtype) { return dtype_table.at(static_cast<int>(dtype)); }

/// The table's sizes in four bits each, which a kernel looks up without a load or a branch.
inline constexpr unsigned packed_dtype_sizes = [] {
  unsigned sizes = 0;
  for (const DTypeTraits& row : dtype_table) sizes |= row.size << 4 * static_cast<int>(row.dtype);
  return sizes;
}();

/// Bytes of one element.
constexpr int size_of(DType dtype) {
  return static_cast<int>(packed_dtype_sizes >> 4 * static_cast<int>(dtype) & 0xf);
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
