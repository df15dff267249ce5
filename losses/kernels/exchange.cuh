#pragma once

#include <fusel/losses/kernels/hopper.cuh>
#include <fusel/tensor/kernels/group.cuh>

#include <array>

namespace fusel::kernels {

inline constexpr int most_block_threads = 256, most_cluster_blocks = 16;

/// Reduces values of up to `Bytes` over a block, or over a cluster of `blocks`. Each warp posts its
/// value to every block, whose barrier counts the bytes in: a barrier of the whole cluster would
/// cost a fence on device memory. Two mailboxes take turns, as a warp may be one reduction ahead.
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

  template <class V, class Combine>
  __device__ V all(V own, V identity, Combine combine, int blocks, int rank) {
    static_assert(sizeof(V) <= Bytes);
    const V of_warp = over_warp(own, combine);
    const unsigned turn = count_++;
    V* values = reinterpret_cast<V*>(mailboxes().values[turn % 2]);
    const int warps = blockDim.x / 32, place = rank * warps + threadIdx.x / 32;
    if (blocks == 1) {
      if (Warp::lane() == 0) values[place] = of_warp;
      __syncthreads();
    } else {
#if __CUDA_ARCH__ >= 900
      const hopper::Barrier arrived = barrier(turn % 2);
      if (threadIdx.x == 0) arrived.arrive_expecting(blocks * warps * sizeof(V));
      if (Warp::lane() < blocks) {
        const auto words = bit_cast<std::array<std::uint32_t, sizeof(V) / 4>>(of_warp);
#pragma unroll
        for (unsigned i = 0; i < sizeof(V) / 4; ++i) {
          arrived.send(Warp::lane(), hopper::address_of(values + place) + 4 * i, words[i]);
        }
      }
      arrived.wait(turn / 2 % 2);
#endif
    }
    V total = Warp::lane() < blocks * warps ? values[Warp::lane()] : identity;
#pragma unroll 1
    for (int i = Warp::lane() + 32; i < blocks * warps; i += 32) total = combine(total, values[i]);
    return over_warp(total, combine);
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
    std::byte values[2][most_cluster_blocks * most_block_threads / 32 * Bytes];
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
