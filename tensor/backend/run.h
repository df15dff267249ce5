#pragma once
// Loading and storing a run of elements in any dtype and stride. The general versions are compiled
// once and called, which keeps every kernel small.

#include <fusel/tensor/backend/span.h>

#include <array>

namespace fusel::kernels {

/// For T float, double or Index, on the CPU.
template <class T>
void load_run(T* values, Span from, int count);
template <class T>
void store_run(Span to, const T* values, int count);

#ifdef __CUDACC__

/// N elements that move as one access of up to 16 bytes, or as several.
template <class E, int N>
struct alignas(sizeof(E) * N < 16 ? sizeof(E) * N : 16) Vector {
  E lanes[N];
};

template <class T, int N, class E>
__device__ __forceinline__ void widen(T* values, const E* from) {
  if constexpr (std::is_same_v<E, BFloat16> && N % 2 == 0) {
    const auto pairs = *reinterpret_cast<const Vector<std::uint32_t, N / 2>*>(from);
#pragma unroll
    for (int k = 0; k < N; k += 2) {  // one instruction each
      values[k] = bit_cast<float>(pairs.lanes[k / 2] << 16);
      values[k + 1] = bit_cast<float>(pairs.lanes[k / 2] & 0xffff0000);
    }
  } else {
    const auto vector = *reinterpret_cast<const Vector<E, N>*>(from);
#pragma unroll
    for (int k = 0; k < N; ++k) values[k] = convert<T>(vector.lanes[k]);
  }
}

/// A Vector with the bytes of N values as E.
template <int N, class E, class T>
__device__ __forceinline__ auto narrowed(const T* values) {
  if constexpr (sizeof(E) == 2 && N % 2 == 0) {
    Vector<std::uint32_t, N / 2> pairs;  // one instruction converts two
#pragma unroll
    for (int k = 0; k < N; k += 2) pairs.lanes[k / 2] = E::pair(values[k], values[k + 1]);
    return pairs;
  } else {
    Vector<E, N> vector;
#pragma unroll
    for (int k = 0; k < N; ++k) vector.lanes[k] = convert<E>(values[k]);
    return vector;
  }
}

template <int N, class E, class T>
__device__ __forceinline__ void narrow(E* to, const T* values) {
  auto vector = narrowed<N, E>(values);
  *reinterpret_cast<decltype(vector)*>(to) = vector;
}

/// If `run` is a whole aligned vector of f32 or narrower floats, calls f with its address.
template <class T, int N, class F>
__device__ __forceinline__ bool as_vector(Span run, int count, F f) {
  if constexpr (std::is_same_v<T, float> && N > 1) {
    const auto address = reinterpret_cast<std::uintptr_t>(run.data);
    const bool whole = run.stride == 1 && count == N;
    const bool halves = whole && address % alignof(Vector<Float16, N>) == 0;
    if (run.dtype == DType::f32 && whole && address % 16 == 0) {
      return f(static_cast<float*>(run.data)), true;
    }
    if (run.dtype == DType::bf16 && halves) return f(static_cast<BFloat16*>(run.data)), true;
    if (run.dtype == DType::f16 && halves) return f(static_cast<Float16*>(run.data)), true;
  }
  return false;
}

template <class T, int N>
__device__ __noinline__ std::array<T, N> load_any(Span from, int count) {
  std::array<T, N> values;
  with_elements(from.data, from.dtype, [&](const auto* p) {
#pragma unroll
    for (int k = 0; k < N; ++k) values[k] = k < count ? convert<T>(p[k * from.stride]) : 0;
  });
  return values;
}

template <class T, int N>
__device__ __noinline__ void store_any(Span to, std::array<T, N> values, int count) {
  with_elements(to.data, to.dtype, [&]<class E>(E* p) {
#pragma unroll
    for (int k = 0; k < N; ++k) {
      if (k < count) p[k * to.stride] = convert<E>(values[k]);
    }
  });
}

#endif

}  // namespace fusel::kernels
