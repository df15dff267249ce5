#pragma once

#include <fusel/tensor/backend/cuda/cluster.cuh>
#include <fusel/tensor/backend/cuda/group.cuh>
#include <fusel/tensor/backend/cuda/tma.cuh>

#include <array>

namespace fusel::kernels {

inline constexpr int most_block_threads = 512, most_cluster_blocks = 16;

/// Runs f on the threads that are `chosen`, of which one `stores` its result. Each f has its own
/// place for that in shared memory, which all threads may read after a barrier.
template <class F>
__device__ const auto& shared_result(bool chosen, bool stores, F f) {
  using Result = decltype(f());
  __shared__ __align__(16) std::byte result[sizeof(Result)];
  if (chosen) {
    const Result own = f();
    if (stores) *reinterpret_cast<Result*>(result) = own;
  }
  return *reinterpret_cast<const Result*>(result);
}

/// A block's first warp, or all of it. Choosing at run time spares a second copy of the code.
struct WarpOrBlock {
  bool whole;

  __device__ static int lane() { return threadIdx.x; }
  __device__ int lanes() const { return whole ? blockDim.x : 32; }
  template <class V, class Combine>
  __device__ V all(V value, Combine combine) const {
    value = Warp::all(value, combine);
    return whole ? ThreadBlock::across_warps(value, combine) : value;
  }
};

/// Reduces values of up to `Bytes` over a block, or over a cluster of `blocks`. The total ends in
/// the first warp of every block:
///
///   1. Warps reduce by shuffles, and the first warp combines their results from shared memory.
///   2. It sends the block's value to every block with st.async, over distributed shared memory.
///   3. Each block waits at an mbarrier that counts the arriving bytes, and combines them.
///
/// A cluster barrier would cost a fence on device memory, which the mbarrier avoids. Two buffers
/// take turns, because a block may be one reduction ahead of another.
template <int Bytes>
class ClusterReduce {
 public:
  __device__ static void open([[maybe_unused]] int blocks) {
#if __CUDA_ARCH__ >= 900
    if (blocks == 1) return;
    if (threadIdx.x < 2) {
      barrier(threadIdx.x).init(1);
      cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
    }
    cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);
#endif
  }

  /// Nothing may be sent to a block before it has initialised its barriers.
  __device__ static void await_peers([[maybe_unused]] int blocks) {
#if __CUDA_ARCH__ >= 900
    if (blocks > 1) cuda::ptx::barrier_cluster_wait();
#endif
  }

  /// Gives f(group, total) to every thread. With `first_only`, the other blocks get some other
  /// value at once, and may end.
  template <class V, class Combine, class F>
  __device__ const auto& all(V own, V identity, Combine combine, int blocks, WarpOrBlock group, F f,
                             bool first_only) {
    V sum = total(own, identity, combine, blocks, first_only);
    if (group.whole) {
      const V& first = shared_result(threadIdx.x == 0, true, [&] { return sum; });
      __syncthreads();
      sum = first;
    }
    const auto& result = shared_result(group.lane() < group.lanes(), threadIdx.x == 0,
                                       [&] { return f(group, sum); });
    __syncthreads();
    return result;
  }

 private:
  /// The block must meet at a barrier before the next call.
  template <class V, class Combine>
  __device__ V total(V own, V identity, Combine combine, [[maybe_unused]] int blocks,
                     [[maybe_unused]] bool first_only) {
    static_assert(sizeof(V) <= Bytes);
    const auto over = [&](const V* values, int count) {
      return over_warp(Warp::lane() < count ? values[Warp::lane()] : identity, combine);
    };
    V* per_warp = reinterpret_cast<V*>(buffers().per_warp);
    own = over_warp(own, combine);
    if (Warp::lane() == 0) per_warp[threadIdx.x / 32] = own;
    __syncthreads();
    if (threadIdx.x >= 32) return own;
    own = over(per_warp, blockDim.x / 32);
#if __CUDA_ARCH__ >= 900
    if (blocks == 1) return own;
    const unsigned turn = count_++;
    V* per_block = reinterpret_cast<V*>(buffers().per_block[turn % 2]);
    const hopper::Barrier arrived = barrier(turn % 2);
    if (Warp::lane() < (first_only ? 1 : blocks))
      send(arrived, Warp::lane(), per_block + block_in_cluster(), own);
    if (first_only && block_in_cluster() > 0) return own;
    if (threadIdx.x == 0) arrived.arrive_expect_tx(blocks * sizeof(V));
    arrived.wait(turn / 2 % 2);
    own = over(per_block, blocks);
#endif
    return own;
  }

  template <class V>
  __device__ static void send([[maybe_unused]] hopper::Barrier arrived, [[maybe_unused]] int block,
                              [[maybe_unused]] V* place, [[maybe_unused]] V value) {
#if __CUDA_ARCH__ >= 900
    const auto words = bit_cast<std::array<std::uint32_t, sizeof(V) / 4>>(value);
#pragma unroll
    for (unsigned i = 0; i < words.size(); ++i)
      arrived.send(block, hopper::address_of(place) + 4 * i, words[i]);
#endif
  }

  template <class V, class Combine>
  __device__ static V over_warp(V value, Combine combine) {
    if constexpr (requires { combine.all(Warp{}, value); }) {
      return combine.all(Warp{}, value);
    } else {
      return Warp::all(value, combine);
    }
  }

  struct alignas(16) Buffers {
    std::byte per_warp[most_block_threads / 32 * Bytes];
    std::byte per_block[2][most_cluster_blocks * Bytes];
    std::uint64_t barriers[2];
  };

  __device__ static Buffers& buffers() {
    __shared__ Buffers memory;
    return memory;
  }

  __device__ static hopper::Barrier barrier(unsigned which) {
    return {hopper::address_of(&buffers().barriers[which])};
  }

  unsigned count_ = 0;
};

}  // namespace fusel::kernels
