// hidden · weightᵀ with the epilogue of exponentials.h. A block stays on its SM and
// takes tiles of 128 rows × 256 columns: one thread feeds a ring of four stages through the copy
// engine, and two warpgroups multiply 64 rows each. Two blocks form a cluster over 256 rows, and
// each loads half of the weight's tile for both, which saves a third of the traffic from L2.

#include <fusel/losses/kernels/exp_epilogue.h>
#include <fusel/tensor/backend/cuda/cluster.cuh>
#include <fusel/tensor/backend/cuda/hopper.cuh>

#include <cudaTypedefs.h>

namespace fusel::kernels {
namespace {

constexpr int tile_rows = 128, depth = 64;
constexpr int stages = 4, threads = 384, multiplying_warps = 8;
constexpr int box_bytes = 128 * depth * 2, stage_bytes = 3 * box_bytes;
constexpr int outbox_bytes = 16 * 64 * 2;  // a warp has two
constexpr int barriers_offset = stages * stage_bytes + multiplying_warps * 2 * outbox_bytes;
constexpr int shared_bytes = barriers_offset + 2 * stages * 8 + 1024;  // with room to align

struct Maps {
  CUtensorMap hidden, weight, out;
};

struct Sizes {
  int rows, vocab, steps, pairs, tiles;  // `pairs` of row tiles, and `tiles` along a row
  bool stores;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

using namespace hopper;

constexpr int tile_columns = ExpEpilogue::tile_columns;

/// Which tile the clusters' i-th is, for this block. Bands of 2048 rows stay in L2 while the weight
/// streams past once.
struct Place {
  int row, tile;

  __device__ Place(const Sizes& sizes, unsigned i) {
    constexpr unsigned band = 8;
    const unsigned first = i / (band * sizes.tiles) * band, within = i - first * sizes.tiles;
    const unsigned height = min(band, sizes.pairs - first);
    row = ((first + within % height) * 2 + blockIdx.x % 2) * tile_rows;
    tile = within / height;
  }
};

template <class F>
__device__ void each_tile(const Sizes& sizes, F f) {
  for (int i = blockIdx.x / 2; i < sizes.pairs * sizes.tiles; i += gridDim.x / 2) f(i);
}

/// A place in the ring, counted from the kernel's start.
struct Stage {
  Address memory;
  unsigned count = 0;

  __device__ Address hidden() const { return memory + count % stages * stage_bytes; }
  __device__ Address weight() const { return hidden() + box_bytes; }
  __device__ Barrier full() const { return {memory + barriers_offset + count % stages * 16}; }
  __device__ Barrier empty() const { return {full().at + 8}; }
  __device__ unsigned parity() const { return count / stages % 2; }
};

__device__ void feed(const Maps& maps, const Sizes& sizes, Stage stage) {
  const int rank = blockIdx.x % 2;
  each_tile(sizes, [&](int i) {
    const auto [row, tile] = Place(sizes, i);
#pragma unroll 1
    for (int step = 0; step < sizes.steps; ++step, ++stage.count) {
      stage.empty().wait(stage.parity() ^ 1);
      stage.full().arrive_expecting(stage_bytes);
      load_box(stage.hidden(), maps.hidden, step * depth, row, stage.full());
      load_box_for_both(stage.weight() + rank * box_bytes, maps.weight, step * depth,
                        tile * tile_columns + rank * 128, stage.full());
    }
  });
}

/// One of a thread's two rows of a tile. Four neighbouring lanes share it, with 64 columns each.
template <int Half>
struct TileRow {
  int row = 0;
  bool real = false;
  int entry = -1, following = -1;
  float offset = 0, sum = 0;

  __device__ static float& at(Accumulator& sums, int i) {
    return sums.d[i / 2 * 4 + 2 * Half + i % 2];
  }

  TileRow() = default;
  /// Made during the product, which hides the wait for these loads.
  __device__ TileRow(const Sizes& sizes, const ExpScratch& scratch, int warp_row, int tile)
      : row(warp_row + 8 * Half + threadIdx.x % 32 / 4), real(row < sizes.rows) {
    if (!real) return;
    entry = scratch.first_entry[Index{row} * sizes.tiles + tile];
    offset = scratch.shift[row];
  }

  /// Called while the last products run, for the same reason.
  __device__ void look_ahead(const ExpScratch& scratch) {
    if (entry >= 0) following = scratch.next_entry[Index{row} * scratch.slots + (entry >> 8)];
  }

  /// Moves the slots' products to `captured`. Registers cannot be indexed, so all are compared.
  __device__ void capture(Accumulator& sums, const ExpScratch& scratch) {
    while (entry >= 0) {
      const Index slot = Index{row} * scratch.slots + (entry >> 8);
      const int column = entry & 255;
      entry = following;
      look_ahead(scratch);
      const int own = column / 2 % 4 == threadIdx.x % 4 ? column / 8 * 2 + column % 2 : -1;
      float product = 0;
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        product = i == own ? at(sums, i) : product;
        at(sums, i) = i == own ? -infinity<float>() : at(sums, i);
      }
      if (own >= 0) scratch.captured[slot] = product;
    }
    __syncwarp();
  }

  /// A tile more than 2^56 from the row's shift takes an offset of its own, to be repaired later.
  __device__ void choose_offset(Accumulator& sums, float to_exponent) {
    float tops[4]{at(sums, 0), at(sums, 1), at(sums, 2), at(sums, 3)};
#pragma unroll
    for (int i = 4; i < 64; ++i) tops[i % 4] = fmaxf(tops[i % 4], at(sums, i));
    float top = fmaxf(fmaxf(tops[0], tops[1]), fmaxf(tops[2], tops[3]));
    top = fmaxf(top, __shfl_xor_sync(~0U, top, 1));
    top = fmaxf(top, __shfl_xor_sync(~0U, top, 2)) * to_exponent;
    if (!(fabsf(top - offset) <= 56)) offset = top == -infinity<float>() ? 0 : ceilf(top);
  }

  /// This row's two of four neighbouring sums, as two bf16.
  __device__ std::uint32_t exponentiate(const float* four, float to_exponent) {
    const float a = fast_exp2(fmaf(four[2 * Half], to_exponent, -offset));
    const float b = fast_exp2(fmaf(four[2 * Half + 1], to_exponent, -offset));
    sum += a + b;
    return BFloat16::pair(a, b);
  }

  __device__ void finish(const Sizes& sizes, const ExpScratch& scratch, int tile) {
    sum += __shfl_xor_sync(~0U, sum, 1);
    sum += __shfl_xor_sync(~0U, sum, 2);
    if (real && threadIdx.x % 4 == 0)
      scratch.partials[Index{row} * sizes.tiles + tile] = {offset, sum};
  }
};

/// A warp's 16 rows of a tile.
struct Strip {
  int first_row = 0, tile = -1;
  TileRow<0> upper;
  TileRow<1> lower;

  /// Takes what is no part of the row's bulk out of the sums, and settles the offsets.
  __device__ void prepare(Accumulator& sums, const Sizes& sizes, const ExpScratch& scratch) {
    if (const int real = sizes.vocab - tile * tile_columns; real < tile_columns) {
      const int own = real - static_cast<int>(threadIdx.x % 4 * 2);
#pragma unroll
      for (int i = 0; i < 128; ++i) {
        if (i / 4 * 8 + i % 2 >= own) sums.d[i] = -infinity<float>();
      }
    }
    upper.capture(sums, scratch);
    lower.capture(sums, scratch);
    upper.choose_offset(sums, scratch.to_exponent);
    lower.choose_offset(sums, scratch.to_exponent);
  }

  /// Exponentiates a box of 64 columns, and sends it through `outbox` to `out` unless that is null.
  __device__ void send(int box, const float* sums, float to_exponent, Address outbox,
                       const CUtensorMap* out) {
    std::uint32_t pairs[4][4];
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      pairs[j / 2][j % 2 * 2] = upper.exponentiate(sums + 4 * j, to_exponent);
      pairs[j / 2][j % 2 * 2 + 1] = lower.exponentiate(sums + 4 * j, to_exponent);
    }
    if (out == nullptr) return;
    const int lane = threadIdx.x % 32;
    if (lane == 0) wait_for_stores<1>();
    __syncwarp();
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      store_fragment(outbox + lane % 16 * 128 + ((2 * j + lane / 16) ^ lane % 8) * 16, pairs[j]);
    }
    fence_async_proxy();
    __syncwarp();
    if (lane == 0) store_box(*out, tile * tile_columns + 64 * box, first_row, outbox);
  }
};

/// A warp has outboxes for two of a tile's four boxes. It keeps the other two in registers, and
/// sends them while the next tile's products run.
__device__ void multiply(const Maps& maps, const Sizes& sizes, const ExpScratch& scratch,
                         Stage stage) {
  // Through a shuffle, so that the compiler keeps what follows from it in uniform registers.
  const int warp = __shfl_sync(~0U, threadIdx.x / 32 - 4, 0), lane = threadIdx.x % 32;
  const Address outboxes = stage.memory + stages * stage_bytes + warp * 2 * outbox_bytes;
  const auto release_previous = [&] {
    if (lane < 2) Stage{stage.memory, stage.count - 1}.empty().arrive_in(lane);
  };
  Strip strip;
  const auto send = [&](int box, const float* sums) {
    strip.send(box, sums, scratch.to_exponent, outboxes + box % 2 * outbox_bytes,
               sizes.stores ? &maps.out : nullptr);
    if (box < 3) return;
    strip.upper.finish(sizes, scratch, strip.tile);
    strip.lower.finish(sizes, scratch, strip.tile);
  };
  // At these steps the outboxes have had time to empty, and the next strip's loads have yet time.
  const int last = sizes.steps - 1, third = min(3, last / 4), fourth = min(7, last / 2);

  Accumulator sums{};
  float kept[64]{};
  each_tile(sizes, [&](int i) {
    for (int step = 0; step <= last; ++step, ++stage.count) {
      stage.full().wait(stage.parity());
      sums.multiply(stage.hidden() + warp / 4 * (box_bytes / 2), stage.weight(), step > 0);
      Accumulator::wait_for_earlier();
      if (step > 0) release_previous();
      if (step == third && strip.tile >= 0) send(2, kept);
      if (step != fourth) continue;
      if (strip.tile >= 0) send(3, kept + 32);
      const auto [first_row, tile] = Place(sizes, i);
      const int row = first_row + 16 * warp;
      strip = {row, tile, {sizes, scratch, row, tile}, {sizes, scratch, row, tile}};
    }
    strip.upper.look_ahead(scratch);
    strip.lower.look_ahead(scratch);
    sums.wait();
    release_previous();

    strip.prepare(sums, sizes, scratch);
    send(0, sums.d);
    send(1, sums.d + 32);
#pragma unroll
    for (int k = 0; k < 64; ++k) kept[k] = sums.d[64 + k];
  });
  send(2, kept);
  send(3, kept + 32);
  if (lane == 0) wait_for_stores<0>();
}

#endif

__global__ void __launch_bounds__(threads, 1)
    exp_gemm_kernel(const __grid_constant__ Maps maps, const Sizes sizes,
                    const ExpScratch scratch) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ std::byte memory[];
  const Address start = (address_of(memory) + 1023) & ~1023U;
  if (threadIdx.x < stages) {
    const Stage stage{start, threadIdx.x};
    stage.full().init(1);
    stage.empty().init(2 * multiplying_warps);  // both blocks read what either loads
    fence_async_proxy();
  }
  sync_cluster();
  wait_for_prior_grid();
  if (threadIdx.x < 128) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (threadIdx.x == 0) feed(maps, sizes, {start});
    __syncwarp();
    sync_cluster();  // neither block may leave while the other still signals it
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    multiply(maps, sizes, scratch, {start});
    __syncwarp();
    sync_cluster();
  }
#endif
}

/// Describes a bf16 matrix to TMA, in boxes of `box_rows` × 64. Boxes may hang over the
/// edge: they read zeros there, and write nothing.
CUtensorMap map_of(const Rows& matrix, Index rows, Index columns, unsigned box_rows) {
  // Through the runtime, so that a machine without the driver can still load the library.
  static const auto encode = [] {
    void* function = nullptr;
    runtime::check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                                    cudaEnableDefault),
                   "loss");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const cuuint64_t sizes[]{static_cast<cuuint64_t>(columns), static_cast<cuuint64_t>(rows)};
  const cuuint64_t row_bytes = 2 * (rows > 1 ? matrix.row_stride : round_up(columns, 8));
  const cuuint32_t box[]{depth, box_rows}, steps[]{1, 1};
  CUtensorMap map{};
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, matrix.base.data, sizes, &row_bytes, box,
             steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  runtime::check(status == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue,
                 "cuTensorMapEncodeTiled");
  return map;
}

}  // namespace

void exp_gemm(Stream stream, const ExpEpilogue& args, const ExpScratch& scratch) {
  const Maps maps{map_of(args.hidden, args.rows, args.width, 128),
                  map_of(args.weight, args.vocab, args.width, 128),
                  args.out ? map_of(args.out, args.rows, args.vocab, 16) : CUtensorMap{}};
  const Sizes sizes{static_cast<int>(args.rows),
                    static_cast<int>(args.vocab),
                    static_cast<int>(ceil_div(args.width, depth)),
                    static_cast<int>(ceil_div(args.rows, 2 * tile_rows)),
                    static_cast<int>(args.tiles()),
                    static_cast<bool>(args.out)};
  const int clusters =
      std::min(runtime::gpu(stream.device()).sm_count / 2, sizes.pairs * sizes.tiles);
  launch_clusters(stream, exp_gemm_kernel, {clusters, 2, threads, shared_bytes}, maps, sizes,
                  scratch);
}

}  // namespace fusel::kernels
