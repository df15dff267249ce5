#pragma once
// Kernels that compute each element from its position.

#include <fusel/tensor/backend/tile.h>

namespace fusel::kernels {

/// out[i] = i.
struct Arange {
  static constexpr bool integers = true, scattered = true;

  Span out;

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    tile.map(out, [](Index i) { return static_cast<T>(i); }, ColumnNumbers{});
  }
};

/// Output number `position` of SplitMix64 (Steele, Lea and Flood, with Vigna's constants).
constexpr std::uint64_t scramble(std::uint64_t position) {
  std::uint64_t x = (position + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

/// out[i] is drawn from scramble(position + i), so it does not depend on the device or the grid.
struct Random {
  static constexpr bool integers = true, scattered = true;
  enum class Law : std::uint8_t { uniform, normal, integer };

  Law law;
  int bits = 0;  // of a uniform number
  Index low = 0;
  std::uint64_t range = 0;
  Span out{};
  std::uint64_t position = 0;

  template <class T>
  FUSEL_HD T sample(std::uint64_t word) const {
    if constexpr (std::is_integral_v<T>) {
      return static_cast<T>(static_cast<std::uint64_t>(low) + word % range);
    } else {
      if (law == Law::uniform) return T(word >> (64 - bits)) / T(std::uint64_t{1} << bits);
      // Box and Muller's transform of the word's two halves.
      const T radius = std::sqrt(-2 * std::log((T(word >> 32) + T(0.5)) * T(0x1p-32)));
      return radius * std::cos(T(word & 0xffffffff) * T(6.283185307179586 * 0x1p-32));
    }
  }

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    tile.map(out, [&](Index i) { return sample<T>(scramble(position + i)); }, ColumnNumbers{});
  }
};

}  // namespace fusel::kernels
