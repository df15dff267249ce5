#pragma once
// The two 16-bit floats, as storage only. Both round to nearest, ties to even.

#include <fusel/tensor/backend/portable.h>

namespace fusel::kernels {

struct BFloat16 {
  std::uint16_t bits;

#ifdef __CUDACC__
  __device__ static std::uint32_t pair(float low, float high) {
    std::uint32_t both;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
  }
#endif

  BFloat16() = default;
  FUSEL_HD explicit BFloat16(float value) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const auto wide = bit_cast<std::uint32_t>(value);
    const std::uint32_t rounded = wide + 0x7fff + (wide >> 16 & 1);
    bits = static_cast<std::uint16_t>(value != value ? 0x7fc0 : rounded >> 16);
#endif
  }
  FUSEL_HD explicit operator float() const { return bit_cast<float>(std::uint32_t{bits} << 16); }
};

struct Float16 {
  std::uint16_t bits;

#ifdef __CUDACC__
  __device__ static std::uint32_t pair(float low, float high) {
    std::uint32_t both;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
  }
#endif

  Float16() = default;
  FUSEL_HD explicit Float16(float value) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const auto wide = bit_cast<std::uint32_t>(value);
    const std::uint32_t size = wide & 0x7fffffff;
    const std::uint32_t normal = (size - (112U << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    // Floats just above 1/2 are 2^-24 apart, as subnormals are, so the addition does the rounding.
    const std::uint32_t subnormal = bit_cast<std::uint32_t>(bit_cast<float>(size) + 0.5F) & 0x7ff;
    const std::uint32_t special = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    const std::uint32_t finite = size < 113U << 23 ? subnormal : normal;
    bits =
        static_cast<std::uint16_t>((wide >> 16 & 0x8000) | (size < 143U << 23 ? finite : special));
#endif
  }
  FUSEL_HD explicit operator float() const {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    const std::uint32_t size = std::uint32_t{bits} & 0x7fff;
    const auto subnormal = bit_cast<std::uint32_t>(static_cast<float>(size) * 0x1p-24F);
    const std::uint32_t rebiased = (size << 13) + ((size < 0x7c00 ? 112U : 224U) << 23);
    return bit_cast<float>((std::uint32_t{bits} & 0x8000) << 16 |
                           (size < 0x400 ? subnormal : rebiased));
#endif
  }
};

/// static_cast, extended to the 16-bit floats.
template <class To, class From>
FUSEL_HD To convert(From value) {
  if constexpr (sizeof(To) == 2 || sizeof(From) == 2) {
    return static_cast<To>(static_cast<float>(value));
  } else {
    return static_cast<To>(value);
  }
}

}  // namespace fusel::kernels
