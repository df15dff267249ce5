#pragma once
// Hopper's instructions by name: transaction barriers, TMA and warpgroup
// products. Addresses are 32-bit offsets into shared memory.

#include <cuda.h>

#include <cstdint>

namespace fusel::kernels::hopper {

using Address = std::uint32_t;

__device__ inline Address address_of(const void* shared) {
  return static_cast<Address>(__cvta_generic_to_shared(shared));
}

__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

/// A phase ends when the expected threads have arrived and the announced bytes have landed.
struct Barrier {
  Address at;

  __device__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(at), "r"(arrivals));
  }
  __device__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(at), "r"(bytes)
                 : "memory");
  }
  /// Arrives at this barrier's twin in block `rank` of the cluster.
  __device__ void arrive_in(int rank) const {
    asm volatile(
        "{ .reg .b32 twin;\n"
        "mapa.shared::cluster.u32 twin, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(at),
        "r"(rank)
        : "memory");
  }
  /// Stores a word at `to` in block `rank`, and counts its bytes at this barrier's twin there.
  __device__ void send(int rank, Address to, std::uint32_t word) const {
    asm volatile(
        "{ .reg .b32 place, twin;\n"
        "mapa.shared::cluster.u32 place, %0, %3;\n"
        "mapa.shared::cluster.u32 twin, %2, %3;\n"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [place], %1, [twin]; }" ::
            "r"(to),
        "r"(word), "r"(at), "r"(rank)
        : "memory");
  }
  __device__ void wait(unsigned parity) const {
    asm volatile(
        "{ .reg .pred over;\n"
        "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
        "@!over bra AGAIN; }" ::"r"(at),
        "r"(parity)
        : "memory");
  }
};

__device__ inline void load_box(Address to, const CUtensorMap& from, int column, int row,
                                Barrier landed) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
      "l"(&from), "r"(column), "r"(row), "r"(landed.at)
      : "memory");
}

/// The same, into the same place in both blocks of a cluster of two.
__device__ inline void load_box_for_both(Address to, const CUtensorMap& from, int column, int row,
                                         Barrier landed) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&from), "r"(column), "r"(row), "r"(landed.at), "h"(std::uint16_t{3})
      : "memory");
}

/// Copies a run of device memory, as the first thing for L2 to evict. Both addresses and
/// the size are multiples of 16.
__device__ inline void load_run(Address to, const void* from, int bytes, Barrier landed) {
  asm volatile(
      "{ .reg .b64 policy;\n"
      "createpolicy.fractional.L2::evict_first.b64 policy;\n"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], policy; }" ::"r"(to),
      "l"(from), "r"(bytes), "r"(landed.at)
      : "memory");
}

/// Asks L2 for some device memory. Both numbers are multiples of 16.
__device__ inline void prefetch(std::int64_t address, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

/// Lets TMA see what this thread has written to shared memory.
__device__ inline void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void store_box(const CUtensorMap& to, int column, int row, Address from) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];\n"
      "cp.async.bulk.commit_group;" ::"l"(&to),
      "r"(column), "r"(row), "r"(from)
      : "memory");
}

/// Waits until at most `Pending` of this thread's stores have yet to read their source.
template <int Pending>
__device__ void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

/// A warp stores 16 × 16 halves from the layout of an accumulator. Lane i gives the address of row
/// i % 16, columns 8 * (i / 16) onwards.
__device__ inline void store_fragment(Address to, const std::uint32_t (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

/// A warpgroup's 64 × 256 sums. Lane l of warp w has, in d[4j + 2h + e], row 16w + 8h + l / 4 and
/// column 8j + 2 (l % 4) + e.
struct Accumulator {
  float d[128];

  /// Queues d = a · bᵀ (+ d if `add`) over 64 bf16 columns. Rows are 128 bytes, swizzled by 128.
  __device__ void multiply(Address a, Address b, bool add) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int k = 0; k < 4; ++k) step(describe(a + 32 * k), describe(b + 32 * k), add || k > 0);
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

  __device__ void step(std::uint64_t a, std::uint64_t b, bool add) {
    // clang-format off
#define FUSEL_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define FUSEL_16(i) FUSEL_4(i), FUSEL_4(i + 4), FUSEL_4(i + 8), FUSEL_4(i + 12)
#define FUSEL_TEN(t) "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9, "
    asm volatile(
        "{ .reg .pred add;\n"
        "setp.ne.b32 add, %130, 0;\n"
        "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {"
        FUSEL_TEN() FUSEL_TEN(1) FUSEL_TEN(2) FUSEL_TEN(3) FUSEL_TEN(4) FUSEL_TEN(5)
        FUSEL_TEN(6) FUSEL_TEN(7) FUSEL_TEN(8) FUSEL_TEN(9) FUSEL_TEN(10) FUSEL_TEN(11)
        "%120, %121, %122, %123, %124, %125, %126, %127}, %128, %129, add, 1, 1, 0, 0; }"
        : FUSEL_16(0), FUSEL_16(16), FUSEL_16(32), FUSEL_16(48),
          FUSEL_16(64), FUSEL_16(80), FUSEL_16(96), FUSEL_16(112)
        : "l"(a), "l"(b), "r"(static_cast<int>(add)));
#undef FUSEL_TEN
#undef FUSEL_16
#undef FUSEL_4
    // clang-format on
  }
};

}  // namespace fusel::kernels::hopper
