#pragma once
// Kernels are written once, and compiled for the CPU by the C++ compiler and for GPUs by nvcc.

#include <bit>
#include <cstdint>

// FUSEL_HD_CALLED is for long functions off the hot path, which would bloat a kernel if inlined.
#ifdef __CUDACC__
#define FUSEL_HD __host__ __device__ __forceinline__
#define FUSEL_HD_CALLED inline __host__ __device__ __noinline__
#else
#define FUSEL_HD [[gnu::always_inline]] inline
#define FUSEL_HD_CALLED inline
#endif

// Marks a loop of independent iterations: unrolled on a GPU, vectorised on the CPU.
#if defined(__CUDA_ARCH__)
#define FUSEL_LANES _Pragma("unroll")
#elif defined(__CUDACC__)
#define FUSEL_LANES
#elif defined(__clang__)
#define FUSEL_LANES _Pragma("clang loop vectorize(assume_safety)")
#else
#define FUSEL_LANES _Pragma("GCC ivdep")
#endif

// On a GPU, unroll a loop over an array that should stay in registers, and leave one rolled whose
// few turns would take less time than fetching more code.
#ifdef __CUDA_ARCH__
#define FUSEL_UNROLLED _Pragma("unroll")
#define FUSEL_ROLLED _Pragma("unroll 1")
#else
#define FUSEL_UNROLLED
#define FUSEL_ROLLED
#endif

namespace fusel::kernels {

using std::bit_cast;
using Index = std::int64_t;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index unit) { return ceil_div(a, unit) * unit; }

}  // namespace fusel::kernels
