#pragma once

#include <fusel/tensor/backend/cuda/cluster.cuh>
#include <fusel/tensor/backend/cuda/group.cuh>
#include <fusel/tensor/backend/cuda/hopper.cuh>

#include <array>

namespace fusel::kernels {

inline constexpr int most_block_threads = 512, most_cluster_blocks = 16;

/// Reduces values of up to `Bytes` over a block, or over a cluster of `blocks`, into each block's
/// first warp. That warp posts its block's value to every block, whose barrier counts the bytes in:
/// a barrier of the whole cluster would cost a fence on device memory. Two mailboxes take turns, as
/// a block may be one reduction ahead.
template <int Bytes>
class Exchange {
 public:
  __device__ static void open([[maybe_unused]] int blocks) {
#if __CUDA_ARCH__ >= 900
    if (blocks == 1) return;
    if (threadIdx.x < 2) {
      barrier(threadIdx.x).init(1);
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
  }

  /// Nothing may be posted to a block before it has opened.
  __device__ static void await_peers([[maybe_unused]] int blocks) {
#if __CUDA_ARCH__ >= 900
    if (blocks > 1) asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
  }

  /// The block must meet at a barrier before the next call.
  template <class V, class Combine>
  __device__ V total(V own, V identity, Combine combine, [[maybe_unused]] int blocks) {
    static_assert(sizeof(V) <= Bytes);
    const auto over = [&](const V* values, int count) {
      return over_warp(Warp::lane() < count ? values[Warp::lane()] : identity, combine);
    };
    V* of_warps = reinterpret_cast<V*>(mailboxes().of_warps);
    own = over_warp(own, combine);
    if (Warp::lane() == 0) of_warps[threadIdx.x / 32] = own;
    __syncthreads();
    if (threadIdx.x >= 32) return own;
    own = over(of_warps, blockDim.x / 32);
#if __CUDA_ARCH__ >= 900
    if (blocks == 1) return own;
    const unsigned turn = count_++;
    V* of_blocks = reinterpret_cast<V*>(mailboxes().of_blocks[turn % 2]);
    const hopper::Barrier arrived = barrier(turn % 2);
    if (threadIdx.x == 0) arrived.arrive_expecting(blocks * sizeof(V));
    if (Warp::lane() < blocks) {
      const auto words = bit_cast<std::array<std::uint32_t, sizeof(V) / 4>>(own);
      const hopper::Address place = hopper::address_of(of_blocks + block_in_cluster());
#pragma unroll
      for (unsigned i = 0; i < sizeof(V) / 4; ++i)
        arrived.send(Warp::lane(), place + 4 * i, words[i]);
    }
    arrived.wait(turn / 2 % 2);
    own = over(of_blocks, blocks);
#endif
    return own;
  }

 private:
  template <class V, class Combine>
  __device__ static V over_warp(V value, Combine combine) {
    if constexpr (requires { combine.all(Warp{}, value); }) {
      return combine.all(Warp{}, value);
    } else {
      return Warp::all(value, combine);
    }
  }

  struct alignas(16) Mailboxes {
    std::byte of_warps[most_block_threads / 32 * Bytes];
    std::byte of_blocks[2][most_cluster_blocks * Bytes];
    std::uint64_t barriers[2];
  };

  __device__ static Mailboxes& mailboxes() {
    __shared__ Mailboxes boxes;
    return boxes;
  }

  __device__ static hopper::Barrier barrier(unsigned which) {
    return {hopper::address_of(&mailboxes().barriers[which])};
  }

  unsigned count_ = 0;
};

}  // namespace fusel::kernels
