#pragma once

#include <fusel/tensor/backend/fault.h>
#include <fusel/tensor/backend/runtime.h>
#include <fusel/tensor/backend/tile.h>

#include <algorithm>

namespace fusel::kernels {

/// Defined in launch.cuh. Each module's cuda.cu lists the kernels to compile it for.
template <class Kernel>
void launch_on_gpu(Stream stream, Grid grid, const Kernel& kernel);

inline constexpr int cpu_width = 512;

/// Calls f(i) for i in [0, count), on all threads if `elements` of work repay waking them.
template <class F>
void parallel_for(Index count, Index elements, F f) {
  if (count < 2 || elements < 32768) {
    for (Index i = 0; i < count; ++i) f(i);
    return;
  }
#ifdef _OPENMP
#pragma omp parallel for schedule(static)
#endif
  for (Index i = 0; i < count; ++i) f(i);
}

/// Flattening lets the compiler see, and so vectorise, each loop's whole body.
template <class T, class Kernel>
[[gnu::flatten, gnu::noinline]] void run_on_cpu(const Kernel& kernel, Grid grid, Index row,
                                                Index first) {
  if constexpr (requires(Tile<T, cpu_width> tile) { kernel.tile(tile); }) {
    const auto count = static_cast<int>(std::min<Index>(cpu_width, grid.cols - first));
    kernel.tile(Tile<T, cpu_width>{row, first, count});
  } else {
    kernel.row(Row<T, cpu_width, OneThread>{row, grid.cols, {}});
  }
}

/// Runs a kernel on the device's current stream. On the CPU a kernel that is `serial()` runs in
/// order on one thread, and one that has a `fault` throws at once if it raised it.
template <class Kernel>
void launch(Device device, Grid grid, const Kernel& kernel) {
  constexpr bool tiled = requires(Tile<float, 1> tile) { kernel.tile(tile); };
  if (grid.rows == 0 || (tiled && grid.cols == 0)) return;
  if constexpr (runtime::built_with_cuda) {
    if (device.is_cuda()) return launch_on_gpu(current_stream(device), grid, kernel);
  }
  const Index pieces = tiled ? ceil_div(grid.cols, cpu_width) : 1;
  Index elements = grid.rows * grid.cols;
  if constexpr (requires { kernel.serial(); }) elements = kernel.serial() ? 0 : elements;
  with_compute_type<Kernel>(grid.compute, [&]<class T>(T) {
    parallel_for(grid.rows * pieces, elements,
                 [&](Index i) { run_on_cpu<T>(kernel, grid, i / pieces, i % pieces * cpu_width); });
  });
  if constexpr (requires { kernel.fault; }) throw_if_faulted(device);
}

}  // namespace fusel::kernels
