#pragma once
// Hopper's warpgroup GEMM, whose operands come from shared memory, and the store of its result.

#include <fusel/tensor/backend/cuda/tma.cuh>

namespace fusel::kernels::hopper {

/// A warp stores 16 × 16 halves from the layout of an accumulator. Lane i gives the address of row
/// i % 16, columns 8 * (i / 16) onwards.
__device__ inline void stmatrix_x4(Address to, const std::uint32_t (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

/// A warpgroup's 64 × 256 sums. Lane l of warp w has, in d[4j + 2h + e], row 16w + 8h + l / 4 and
/// column 8j + 2 (l % 4) + e.
struct Accumulator {
  float d[128];

  /// Queues d = a · bᵀ (+ d if `add`) over rows of 128 bytes of bf16 or E4M3, swizzled by 128.
  template <bool Fp8>
  __device__ void multiply(Address a, Address b, bool add) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int k = 0; k < 4; ++k) step<Fp8>(describe(a + 32 * k), describe(b + 32 * k), add || k > 0);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  /// Waits for all but the last multiply().
  __device__ static void wait_for_earlier() {
    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
  }

  __device__ void wait() {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    // Keeps the compiler from reading the sums early.
#pragma unroll
    for (float& sum : d) asm volatile("" : "+f"(sum)::"memory");
  }

 private:
  /// The address, 1024 bytes from one group of 8 rows to the next, and the swizzle.
  __device__ static std::uint64_t describe(Address at) {
    return (at & 0x3ffff) >> 4 | std::uint64_t{1} << 16 | std::uint64_t{1024 >> 4} << 32 |
           std::uint64_t{1} << 62;
  }

  template <bool Fp8>
  __device__ void step(std::uint64_t a, std::uint64_t b, bool add) {
    // clang-format off
#define FUSEL_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define FUSEL_16(i) FUSEL_4(i), FUSEL_4(i + 4), FUSEL_4(i + 8), FUSEL_4(i + 12)
#define FUSEL_TEN(t) "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9, "
#define FUSEL_WGMMA(types, layouts) asm volatile(                                               \
        "{ .reg .pred add;\n"                                                                   \
        "setp.ne.b32 add, %130, 0;\n"                                                           \
        "wgmma.mma_async.sync.aligned.m64n256" types " {"                                       \
        FUSEL_TEN() FUSEL_TEN(1) FUSEL_TEN(2) FUSEL_TEN(3) FUSEL_TEN(4) FUSEL_TEN(5)            \
        FUSEL_TEN(6) FUSEL_TEN(7) FUSEL_TEN(8) FUSEL_TEN(9) FUSEL_TEN(10) FUSEL_TEN(11)         \
        "%120, %121, %122, %123, %124, %125, %126, %127}, %128, %129, add, 1, 1" layouts "; }"  \
        : FUSEL_16(0), FUSEL_16(16), FUSEL_16(32), FUSEL_16(48),                                \
          FUSEL_16(64), FUSEL_16(80), FUSEL_16(96), FUSEL_16(112)                               \
        : "l"(a), "l"(b), "r"(static_cast<int>(add)))
    if constexpr (Fp8) FUSEL_WGMMA("k32.f32.e4m3.e4m3", "");
    if constexpr (!Fp8) FUSEL_WGMMA("k16.f32.bf16.bf16", ", 0, 0");
#undef FUSEL_WGMMA
#undef FUSEL_TEN
#undef FUSEL_16
#undef FUSEL_4
    // clang-format on
  }
};

}  // namespace fusel::kernels::hopper
