#pragma once

#include <fusel/ops/kernels/lanes.h>
#include <fusel/tensor/stream.h>

namespace fusel::kernels {

/// Writes the columns of each lane's `out.length` best values, best first.
struct TopIndices {
  static constexpr bool integers = true;

  Lanes in, out;
  bool largest;

  /// A value and its column as one unsigned number, larger for the better. No two are equal.
  template <class T>
  FUSEL_HD auto key(T value, Index column) const {
    using Bits = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
    using Key = std::conditional_t<sizeof(T) == 4, std::uint64_t, __uint128_t>;
    constexpr Bits sign = Bits{1} << (8 * sizeof(T) - 1);
    auto bits = bit_cast<Bits>(value == 0 ? T{0} : value);
    bits = std::is_floating_point_v<T> && (bits & sign) != 0 ? ~bits : bits ^ sign;
    if (value != value) bits = ~Bits{0};
    return Key{largest ? bits : ~bits} << 32 | static_cast<std::uint32_t>(~column);
  }

  template <class Key>
  FUSEL_HD static Index column_of(Key key) {
    return ~static_cast<std::uint32_t>(key);
  }
};

void top_indices(Device device, Grid grid, const TopIndices& args);
void top_indices_on_gpu(Stream stream, Grid grid, const TopIndices& args);

}  // namespace fusel::kernels
