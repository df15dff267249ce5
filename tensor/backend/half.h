#pragma once
// The two 16-bit floats, as storage only. Both round to nearest, ties to even. A GPU has an
// instruction for each conversion. For the CPU they are spelt out so that they vectorise: there and
// back, Eigen's take 3.1 times as long for bf16 and 1.9 times for f16, and _Float16 1.2 times.

#include <fusel/tensor/backend/portable.h>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace fusel::kernels {

struct BFloat16 {
  std::uint16_t bits;

#ifdef __CUDACC__
  __device__ static std::uint32_t pair(float low, float high) {
    return bit_cast<std::uint32_t>(__nv_bfloat162_raw(__floats2bfloat162_rn(low, high)));
  }
#endif

  BFloat16() = default;
  FUSEL_HD explicit BFloat16(float value) {
#ifdef __CUDA_ARCH__
    bits = __bfloat16_as_ushort(__float2bfloat16_rn(value));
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
    return bit_cast<std::uint32_t>(__half2_raw(__floats2half2_rn(low, high)));
  }
#endif

  Float16() = default;
  FUSEL_HD explicit Float16(float value) {
#ifdef __CUDA_ARCH__
    bits = __half_as_ushort(__float2half_rn(value));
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
    return __half2float(__ushort_as_half(bits));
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
