#pragma once

#include <fusel/tensor/backend/cuda/cluster.cuh>
#include <fusel/tensor/backend/cuda/group.cuh>
#include <fusel/tensor/backend/launch.h>

namespace fusel::kernels {

/// Eight 16-bit elements make one 16-byte access. A kernel that has `scattered` takes one column a
/// thread, so that a warp's accesses fall together.
template <class Kernel>
constexpr int gpu_width = requires { Kernel::scattered; } ? 1 : 8;

/// Calls f(i) for i below Count, unrolled so that arrays stay in registers.
template <int Count, class F>
__device__ __forceinline__ void each(F f) {
#pragma unroll
  for (int i = 0; i < Count; ++i) f(i);
}

inline constexpr int tile_threads = 256, most_row_threads = 512;

template <class T, class Kernel>
__global__ void __launch_bounds__(tile_threads)
    run_tiles(const __grid_constant__ Kernel kernel, Grid grid, Index tiles_in_row) {
  wait_for_prior_grid();
  constexpr int width = gpu_width<Kernel>;
  const Index i = Index{blockIdx.x} * tile_threads + threadIdx.x;
  if (i >= grid.rows * tiles_in_row) return;
  const Index row = grid.rows == 1 ? 0 : i / tiles_in_row;
  const Index first = (i - row * tiles_in_row) * width;
  kernel.tile(Tile<T, width>{row, first, static_cast<int>(min(Index{width}, grid.cols - first))});
}

template <class T, class Kernel>
__global__ void __launch_bounds__(most_row_threads)
    run_rows(const __grid_constant__ Kernel kernel, Grid grid) {
  wait_for_prior_grid();
  for (Index row = blockIdx.x; row < grid.rows; row += gridDim.x) {
    kernel.row(Row<T, gpu_width<Kernel>, ThreadBlock>{row, grid.cols, {}});
  }
}

template <class Kernel>
void launch_on_gpu(Stream stream, Grid grid, const Kernel& kernel) {
  const runtime::DeviceScope scope(stream.device());
  const Index tiles_in_row = ceil_div(grid.cols, gpu_width<Kernel>);
  with_compute_type<Kernel>(grid.compute, [&]<class T>(T) {
    if constexpr (requires(Tile<T, 1> tile) { kernel.tile(tile); }) {
      const Index blocks = ceil_div(grid.rows * tiles_in_row, tile_threads);
      launch_clusters(stream, run_tiles<T, Kernel>, {blocks, 1, tile_threads}, kernel, grid,
                      tiles_in_row);
    } else {
      const auto threads =
          static_cast<int>(std::clamp<Index>(round_up(tiles_in_row, 32), 32, most_row_threads));
      launch_clusters(stream, run_rows<T, Kernel>,
                      {std::min<Index>(grid.rows, 1 << 30), 1, threads}, kernel, grid);
    }
  });
}

}  // namespace fusel::kernels
