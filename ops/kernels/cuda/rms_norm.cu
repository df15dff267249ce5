// Norm and NormBackward of norm.h for the case that a training step spends its time on: RMSNorm of
// bf16 [rows, width], with a weight.
//
// A row is only a few kilobytes, so a block that took one at a time would mostly wait for memory.
// Here each thread owns 8 columns, and holds them in registers for 4 rows at once. Every element is
// then read once, many loads are in flight, and one reduction across the block serves four rows.

#include <fusel/ops/kernels/norm.h>
#include <fusel/tensor/backend/cuda/launch.cuh>

namespace fusel::kernels {
namespace {

constexpr int together = 4, width = 8, most_threads = 512;
using Floats = std::array<float, width>;
using Sums = std::array<float, together>;

/// This thread's columns. What lies outside the tensor reads as 0, and is not written.
struct Columns {
  Index cols, end_row;

  __device__ bool has(Index row) const { return threadIdx.x * width < cols && row < end_row; }
  template <class E>
  __device__ E* at(Span x, Index row) const {
    return static_cast<E*>(x.data) + row * cols + threadIdx.x * width;
  }
  __device__ uint4 load(Span x, Index row) const {
    return has(row) ? *reinterpret_cast<const uint4*>(at<BFloat16>(x, row)) : uint4{};
  }
  template <class E = BFloat16>
  __device__ void store(Span x, Index row, const Floats& values) const {
    if (has(row)) narrow<width>(at<E>(x, row), values.data());
  }
};

__device__ Floats widened(uint4 raw, float offset = -0.F) {
  const unsigned pairs[] = {raw.x, raw.y, raw.z, raw.w};
  Floats values;
#pragma unroll
  for (int k = 0; k < width; ++k)
    values[k] =
        __uint_as_float(k % 2 == 0 ? pairs[k / 2] << 16 : pairs[k / 2] & 0xffff0000) + offset;
  return values;
}

__device__ Sums block_sums(Sums own) {
  return ThreadBlock::all(own, [](Sums a, Sums b) {
    each<together>([&](int i) { a[i] += b[i]; });
    return a;
  });
}

/// y = x / σ · weight + residual, with σ = √(mean(x²) + eps). Each block takes four rows.
__global__ void __launch_bounds__(most_threads) rms_norm_forward(const Norm args, Grid grid) {
  wait_for_prior_grid();
  const Columns own{grid.cols, grid.rows};
  const Index first = Index{blockIdx.x} * together;
  uint4 x[together], residual[together];
  each<together>([&](int i) {
    x[i] = own.load(args.in, first + i);
    residual[i] = args.addend ? own.load(args.addend, first + i) : uint4{};
  });
  const Floats weight = widened(own.load(args.weight, 0), args.offset);
  Sums squares{};
  each<together>([&](int i) {
    const Floats v = widened(x[i]);
    each<width>([&](int k) { squares[i] += v[k] * v[k]; });
  });
  squares = block_sums(squares);
  each<together>([&](int i) {
    const float inverse =
        1 / std::sqrt(squares[i] / static_cast<float>(grid.cols) + static_cast<float>(args.eps));
    const Floats v = widened(x[i]);
    Floats y = widened(residual[i]);
    each<width>([&](int k) { y[k] += v[k] * inverse * weight[k]; });
    own.store(args.out, first + i, y);
    if (args.moments && threadIdx.x == 0 && first + i < grid.rows)
      static_cast<Pair<float>*>(args.moments.data)[first + i] = {0, inverse};
  });
}

/// With n = x / σ and u = g · weight, dx (+)= (u - n · mean(u n)) / σ. Each block takes a slab of
/// rows, and sums its part of dweight = Σ g · n in registers.
__global__ void __launch_bounds__(most_threads)
    rms_norm_backward(const NormBackward args, Grid grid) {
  wait_for_prior_grid();
  const Index start = blockIdx.x * args.depth;
  const Columns own{grid.cols, smaller(start + args.depth, args.rows)};
  const Floats weight = widened(own.load(args.weight, 0), args.offset);
  Floats weight_sum{};
  for (Index first = start; first < own.end_row; first += together) {
    uint4 x[together], g[together], before[together];
    Sums inverse, products{};
    each<together>([&](int i) {
      x[i] = own.load(args.in, first + i);
      g[i] = own.load(args.upstream, first + i);
      before[i] = args.adds ? own.load(args.dx, first + i) : uint4{};
      inverse[i] = own.has(first + i)
                       ? static_cast<const Pair<float>*>(args.moments.data)[first + i].second
                       : 0;
    });
    each<together>([&](int i) {
      const Floats v = widened(x[i]), upstream = widened(g[i]);
      each<width>([&](int k) {
        const float term = upstream[k] * v[k] * inverse[i];
        weight_sum[k] += term;
        products[i] += term * weight[k];
      });
    });
    products = block_sums(products);
    each<together>([&](int i) {
      const float along = inverse[i] * products[i] / static_cast<float>(grid.cols);
      const Floats v = widened(x[i]), upstream = widened(g[i]);
      Floats dx = widened(before[i]);
      each<width>([&](int k) { dx[k] += (upstream[k] * weight[k] - v[k] * along) * inverse[i]; });
      own.store(args.dx, first + i, dx);
    });
  }
  if (args.weight_sums)
    Columns{grid.cols, grid.rows}.store<float>(args.weight_sums, blockIdx.x, weight_sum);
}

template <class Args>
bool launch_if_suited(Stream stream, void (*kernel)(Args, Grid), Index blocks, Grid grid,
                      const Args& args, std::initializer_list<Span> spans) {
  const auto suits = [](Span x) {
    return x && x.dtype == DType::bf16 && reinterpret_cast<std::uintptr_t>(x.data) % 16 == 0;
  };
  if (args.centred || blocks == 0 || grid.cols == 0 || grid.cols % width != 0 ||
      grid.cols > width * most_threads || !std::ranges::all_of(spans, suits))
    return false;
  const runtime::DeviceScope scope(stream.device());
  launch_clusters(stream, kernel, {blocks, 1, static_cast<int>(round_up(grid.cols / width, 32))},
                  args, grid);
  return true;
}

}  // namespace

bool launch_in_registers(Stream stream, Grid grid, const Norm& args) {
  return launch_if_suited(stream, rms_norm_forward, ceil_div(grid.rows, together), grid, args,
                          {args.in, args.weight, args.out, args.addend ? args.addend : args.in});
}

bool launch_in_registers(Stream stream, Grid grid, const NormBackward& args) {
  return launch_if_suited(stream, rms_norm_backward, grid.rows, grid, args,
                          {args.in, args.weight, args.upstream, args.dx});
}

}  // namespace fusel::kernels
