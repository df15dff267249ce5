#pragma once
// Hopper's asynchronous copies: TMA, and the mbarriers at which they complete. What cuda::ptx
// lacks, such as cache hints and an arrival without a cluster-wide fence, is inline PTX.

#include <cuda.h>
#include <cuda/ptx>

#include <cstdint>

namespace fusel::kernels::hopper {

/// An offset into shared memory, which takes one register where a pointer takes two.
using Address = std::uint32_t;

__device__ inline Address address_of(const void* shared) {
  return static_cast<Address>(__cvta_generic_to_shared(shared));
}

template <class T = void>
__device__ T* pointer_to(Address at) {
  return static_cast<T*>(__cvta_shared_to_generic(at));
}

__device__ inline void sync_cluster() {
  cuda::ptx::barrier_cluster_arrive();
  cuda::ptx::barrier_cluster_wait();
}

/// A phase ends when the expected threads have arrived and the announced bytes have landed.
struct Barrier {
  Address at;

  __device__ std::uint64_t* pointer() const { return pointer_to<std::uint64_t>(at); }

  __device__ void init(unsigned arrivals) const { cuda::ptx::mbarrier_init(pointer(), arrivals); }
  __device__ void arrive_expect_tx(unsigned bytes) const {
    cuda::ptx::mbarrier_arrive_expect_tx(cuda::ptx::sem_release, cuda::ptx::scope_cta,
                                         cuda::ptx::space_shared, pointer(), bytes);
  }
  /// Arrives at this barrier's twin in block `rank` of the cluster.
  __device__ void arrive_remote(int rank) const {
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
    while (!cuda::ptx::mbarrier_try_wait_parity(pointer(), parity)) {
    }
  }
};

/// Copies the box of a matrix that starts at [row, column] into shared memory.
__device__ inline void tma_load(Address to, const CUtensorMap& from, int column, int row,
                                Barrier landed) {
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global, pointer_to(to),
                                  &from, {column, row}, landed.pointer());
}

/// The same, into the same place in both blocks of a cluster of two.
__device__ inline void tma_load_multicast(Address to, const CUtensorMap& from, int column, int row,
                                          Barrier landed) {
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global, pointer_to(to),
                                  &from, {column, row}, landed.pointer(), std::uint16_t{0b11});
}

/// Copies a run of device memory, as the first thing for L2 to evict. Both addresses and
/// the size are multiples of 16.
__device__ inline void bulk_load(Address to, const void* from, int bytes, Barrier landed) {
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
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
}

__device__ inline void tma_store(const CUtensorMap& to, int column, int row, Address from) {
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_global, cuda::ptx::space_shared, &to,
                                  {column, row}, pointer_to(from));
  cuda::ptx::cp_async_bulk_commit_group();
}

/// Waits until at most `Pending` of this thread's stores have yet to read their source.
template <int Pending>
__device__ void tma_store_wait() {
  cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<Pending>{});
}

}  // namespace fusel::kernels::hopper
