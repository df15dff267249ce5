#pragma once
// Scalar mathematics for kernels.

#include <fusel/tensor/backend/portable.h>

#include <cmath>
#include <limits>
#include <numbers>

namespace fusel::kernels {

template <class T>
constexpr T infinity() {
  return std::numeric_limits<T>::infinity();
}

/// 0 for integers.
template <class T>
constexpr T not_a_number() {
  return std::numeric_limits<T>::quiet_NaN();
}

// The float versions of exp and log are good to a few units in the last place. A GPU has an
// instruction for each; for the CPU they are spelt out, since a call into libm does not vectorise.

FUSEL_HD_CALLED double fast_exp(double x) { return std::exp(x); }
FUSEL_HD_CALLED double fast_log(double x) { return std::log(x); }

#ifdef __CUDACC__
__device__ __forceinline__ float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
#endif

/// Results under 1e-38 become 0.
FUSEL_HD float fast_exp(float x) {
#ifdef __CUDA_ARCH__
  return fast_exp2(x * 1.442695041F);
#else
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds n and leaves it in the low bits.
  const float shifted = x * std::numbers::log2e_v<float> + 0x1.8p23F;
  const float n = shifted - 0x1.8p23F;
  const float r = x - n * 0x1.63p-1F + n * 2.12194440e-4F;
  float y = 1.F / 5040;
  y = y * r + 1.F / 720;
  y = y * r + 1.F / 120;
  y = y * r + 1.F / 24;
  y = y * r + 1.F / 6;
  y = y * r + 0.5F;
  y = (y * r + 1) * r + 1;
  y = bit_cast<float>(bit_cast<std::uint32_t>(y) + (bit_cast<std::uint32_t>(shifted) << 23));
  y = x < 88.7228F ? y : x * infinity<float>();  // keeps a NaN
  return x < -87.33F ? 0 : y;
#endif
}

/// exp(x * rate), where a GPU folds a rate that a loop shares into its own change of base.
template <class T>
FUSEL_HD T fast_exp(T x, T rate) {
#ifdef __CUDA_ARCH__
  return sizeof(T) == 4 ? fast_exp2(x * (rate * 1.442695041F)) : fast_exp(x * rate);
#else
  return fast_exp(x * rate);
#endif
}

FUSEL_HD float fast_log(float x) {
#ifdef __CUDA_ARCH__
  return __logf(x);
#else
  // x = 2^n m with m in [sqrt(1/2), sqrt(2)), and log m = 2 atanh((m - 1) / (m + 1)).
  const bool subnormal = x < 0x1p-126F;
  const auto bits = bit_cast<std::uint32_t>(subnormal ? x * 0x1p23F : x);
  const std::int32_t n = static_cast<std::int32_t>(bits - 0x3f3504f3) >> 23;
  const auto m = bit_cast<float>(bits - (static_cast<std::uint32_t>(n) << 23));
  const float s = (m - 1) / (m + 1), s2 = s * s;
  const float series = (((2.F / 9 * s2 + 2.F / 7) * s2 + 2.F / 5) * s2 + 2.F / 3) * s2 + 2;
  const float power = static_cast<float>(n) - (subnormal ? 23.F : 0.F);
  const float y = x < infinity<float>() ? power * std::numbers::ln2_v<float> + s * series : x;
  const float edge = x == 0 ? -infinity<float>() : not_a_number<float>();
  return x > 0 ? y : edge;
#endif
}

/// For an x that is not subnormal, which saves a GPU three instructions of five.
template <class T>
FUSEL_HD T fast_log_of_normal(T x) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 4) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x * 0.693147181F;
  }
#endif
  return fast_log(x);
}

/// A GPU needs two instructions. The divisor must not be subnormal, and one over 2¹²⁶ gives 0.
template <class T>
FUSEL_HD T fast_divide(T a, T b) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 4) return __fdividef(a, b);
#endif
  return a / b;
}

FUSEL_HD_CALLED double fast_tanh(double x) { return std::tanh(x); }

FUSEL_HD float fast_tanh(float x) {
#ifdef __CUDA_ARCH__
  return tanhf(x);
#else
  // Near 0 the exponential form cancels, so the series takes over.
  const float s = x * x;
  const float series = (((62.F / 2835 * s - 17.F / 315) * s + 2.F / 15) * s - 1.F / 3) * s * x + x;
  return s < 0.1F ? series : std::copysign(1 - 2 / (fast_exp(2 * std::abs(x)) + 1), x);
#endif
}

// Both pass over a NaN in `b`.

template <class T>
FUSEL_HD T larger(T a, T b) {
#ifdef __CUDA_ARCH__
  return ::max(a, b);
#else
  return b > a ? b : a;
#endif
}

template <class T>
FUSEL_HD T smaller(T a, T b) {
#ifdef __CUDA_ARCH__
  return ::min(a, b);
#else
  return b < a ? b : a;
#endif
}

/// What to subtract before exp, given the largest value: inf - inf would be NaN.
template <class T>
FUSEL_HD T finite_or_zero(T x) {
  return std::abs(x) == infinity<T>() ? 0 : x;
}

template <class T>
FUSEL_HD_CALLED T log_add_exp(T a, T b) {
  if (a == b) return a + std::numbers::ln2_v<T>;  // infinities too
  return (a > b ? a : b) + std::log1p(std::exp(-std::abs(a - b)));
}

// Ways to combine values in a reduction.

struct Add {
  template <class T>
  FUSEL_HD T operator()(T a, T b) const {
    return a + b;
  }
};

struct Larger {
  template <class T>
  FUSEL_HD T operator()(T a, T b) const {
    return larger(a, b);
  }
};

/// Two values that one pass reduces together.
template <class T>
struct Pair {
  T first, second;
};

template <class T>
FUSEL_HD Pair<T> operator+(Pair<T> a, Pair<T> b) {
  return {a.first + b.first, a.second + b.second};
}

template <class T>
FUSEL_HD Pair<T> larger(Pair<T> a, Pair<T> b) {
  return {larger(a.first, b.first), larger(a.second, b.second)};
}

}  // namespace fusel::kernels
