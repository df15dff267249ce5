#pragma once
// E4M3 has a sign, 4 bits of exponent with a bias of 7, and 3 of fraction. It has no infinity, and
// all ones are NaN. See "FP8 Formats for Deep Learning" (arXiv 2209.05433).

#include <fusel/tensor/backend/tile.h>
#include <fusel/tensor/kernels/functions.h>

#ifdef __CUDACC__
#include <cuda_fp8.h>
#endif

namespace fusel::kernels {

inline constexpr float largest_e4m3 = 448;

/// The bytes of two numbers, rounded to nearest, with ties to even.
FUSEL_HD std::uint16_t to_e4m3(float low, float high) {
#ifdef __CUDA_ARCH__
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
#else
  const auto one = [](float x) -> std::uint32_t {
    const float size = smaller(std::abs(x), largest_e4m3);
    const auto bits = bit_cast<std::uint32_t>(size);
    const std::uint32_t normal = (bits - (120U << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
    // Floats just above 2^14 are 2^-9 apart, as subnormals are, so the addition does the rounding.
    const auto subnormal = bit_cast<std::uint32_t>(size + 0x1p14F) & 0xf;
    return x != x ? 0x7f : (std::signbit(x) ? 0x80 : 0) | (size < 0x1p-6F ? subnormal : normal);
  };
  return static_cast<std::uint16_t>(one(low) | one(high) << 8);
#endif
}

/// Each row x of [rows, cols] becomes x / s in E4M3, with s = max |x| / 448. Unless `gate` is
/// Fn::copy, x = gate(a) · b of an input [rows, 2 · cols]. The columns are a multiple of 8.
template <Fn gate>
struct QuantizeRows {
  Span in;
  std::uint8_t* bytes;
  float* scales;

  template <class R, class T = typename R::Value>
  FUSEL_HD void row(R row) const {
    const Span first = in.at(row.index * row.cols * (gate == Fn::copy ? 1 : 2));
    const auto each_tile = [&](auto f) {
      row.each_tile([&](const auto& tile) {
        auto x = tile.load(first);
        if constexpr (gate != Fn::copy) {
          const auto up = tile.load(first.at(row.cols));
          tile.each([&](int k) { x[k] = call<gate>(x[k]) * up[k]; });
        }
        f(tile, x);
      });
    };
    T most = T(1e-30);
    each_tile([&](const auto& tile, const auto& x) {
      most = tile.fold(most, Larger{}, [&](int k) { return std::abs(x[k]); });
    });
    const T scale = row.group.all(most, Larger{}) / largest_e4m3, inverse = 1 / scale;
    if (row.is_leader()) scales[row.index] = static_cast<float>(scale);
    each_tile([&](const auto& tile, const auto& x) {
      auto* to = reinterpret_cast<std::uint64_t*>(bytes + row.index * row.cols + tile.first);
      FUSEL_UNROLLED
      for (int k = 0; k < static_cast<int>(x.size()) && k < tile.count; k += 8) {
        std::uint64_t eight = 0;
        FUSEL_UNROLLED
        for (int i = 0; i < 8; i += 2)
          eight |= std::uint64_t{to_e4m3(float(x[k + i] * inverse), float(x[k + i + 1] * inverse))}
                   << 8 * i;
        to[k / 8] = eight;
      }
    });
  }
};

/// out[i] = the number that bytes[i] stands for.
struct FromE4m3 {
  const std::uint8_t* bytes;
  Span out;

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    tile.map(
        out,
        [bytes = bytes](Index i) {
          const int size = bytes[i] & 0x7f;
          const float normal = bit_cast<float>((size + (120 << 3)) << 20),
                      x = size < 8 ? static_cast<float>(size) * 0x1p-9F : normal;
          return size == 0x7f ? not_a_number<float>() : bytes[i] > 0x7f ? -x : x;
        },
        ColumnNumbers{});
  }
};

}  // namespace fusel::kernels
