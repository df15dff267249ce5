// Radix selection, one block a lane: find the k-th best key a byte at a time, collect the keys that
// reach it, and place each by counting those above it.

#include <fusel/ops/kernels/topk.h>
#include <fusel/tensor/backend/cuda/launch.cuh>
#include <fusel/tensor/detail/impl.h>

#include <cub/block/block_scan.cuh>

namespace fusel::kernels {
namespace {

constexpr int threads = 256;  // one for each value of a byte

template <class T, class Key = decltype(TopIndices{}.key(T{}, 0))>
__global__ void __launch_bounds__(threads) select_best(TopIndices args, Index cols, Key* scratch) {
  using Scan = cub::BlockScan<unsigned, threads>;
  __shared__ typename Scan::TempStorage scan;
  __shared__ unsigned histogram[threads], chosen_byte, still_wanted, candidates, collected;

  const Index lane = blockIdx.x, k = args.out.length;
  const auto each_key = [&](auto f) {
    Row<T, 8, ThreadBlock>{lane, cols, {}}.each_tile([&](const auto& tile) {
      const auto x = tile.load(args.in[lane]);
      tile.each([&](int i) { f(args.key(x[i], tile.first + i)); });
    });
  };

  // The worst of the threads' bests has 256 keys at or above it. Few keys pass that bar, which
  // spares the histogram most of its atomics.
  Key bar = 0;
  if (k <= threads) {
    each_key([&](Key key) { bar = key > bar ? key : bar; });
    bar = ThreadBlock::all(bar, [](Key a, Key b) { return a < b ? a : b; });
  }

  Key prefix = 0;
  auto wanted = static_cast<unsigned>(k);
  for (int shift = 8 * sizeof(T) + 24; shift >= 0; shift -= 8) {
    histogram[threadIdx.x] = 0;
    __syncthreads();
    each_key([&](Key key) {
      if (key >= bar && (key ^ prefix) >> shift < 256) {
        atomicAdd(&histogram[static_cast<unsigned>(key >> shift) & 255], 1);
      }
    });
    __syncthreads();
    const unsigned byte = 255 - threadIdx.x, here = histogram[byte];
    unsigned above = 0;
    Scan(scan).ExclusiveSum(here, above);
    if (above < wanted && wanted <= above + here) {
      chosen_byte = byte;
      still_wanted = wanted - above;
      candidates = here;
      collected = 0;
    }
    __syncthreads();
    prefix |= Key{chosen_byte} << shift;
    wanted = still_wanted;
    if (candidates == wanted) break;
  }

  Key* best = scratch + lane * k;
  each_key([&](Key key) {
    if (key >= bar && key >= prefix) best[atomicAdd(&collected, 1)] = key;
  });
  __syncthreads();
  for (Index i = threadIdx.x; i < k; i += threads) {
    const Key key = best[i];
    Index place = 0;
    for (Index j = 0; j < k; ++j) place += best[j] > key;
    args.out[lane].set(place, TopIndices::column_of(key));
  }
}

}  // namespace

void top_indices_on_gpu(Stream stream, Grid grid, const TopIndices& args) {
  const runtime::DeviceScope scope(stream.device());
  with_compute_type<TopIndices>(grid.compute, [&]<class T>(T) {
    using Key = decltype(args.key(T{}, 0));
    const Storage scratch(grid.rows * args.out.length * sizeof(Key), stream.device());
    select_best<T><<<static_cast<unsigned>(grid.rows), threads, 0, runtime::handle(stream)>>>(
        args, grid.cols, reinterpret_cast<Key*>(scratch.data));
  });
  runtime::check(cudaGetLastError(), "topk");
}

}  // namespace fusel::kernels
