// E = 2^(to_exponent · X · Wᵀ - offset), for X [rows, H] and W [V, H] in bf16. The epilogue also
// sums each row of each tile, and takes the slots' logits aside; exp_epilogue.h says why.
//
// This is a persistent, warp-specialised GEMM over tiles of 128 rows × 256 columns. One producer
// thread fills a ring of four stages through TMA, 64 columns of H at a time, and two consumer
// warpgroups run wgmma on 64 rows each. Two blocks form a cluster over 256 rows. Each loads half of
// W's tile and multicasts it to both, which saves a third of the traffic from L2.

#include <fusel/losses/kernels/exp_epilogue.h>
#include <fusel/tensor/backend/cuda/cluster.cuh>
#include <fusel/tensor/backend/cuda/wgmma.cuh>

#include <cudaTypedefs.h>

namespace fusel::kernels {
namespace {

constexpr int tile_rows = 128, tile_k = 64;
constexpr int stages = 4, threads = 384, consumer_warps = 8;
constexpr int box_bytes = 128 * tile_k * 2, stage_bytes = 3 * box_bytes;
constexpr int staging_tile_bytes = 16 * 64 * 2;  // Each warp has two for its TMA stores.
constexpr int barriers_offset = stages * stage_bytes + consumer_warps * 2 * staging_tile_bytes;
constexpr int shared_bytes =
    barriers_offset + 2 * stages * 8 + 1024;  // The swizzle needs alignment.

struct Maps {
  CUtensorMap hidden, weight, out;
};

struct Sizes {
  int rows, vocab, steps, pairs, tiles;  // There are `pairs` of row tiles, and `tiles` in a row.
  bool stores;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

using namespace hopper;

constexpr int tile_columns = ExpEpilogue::tile_columns;

/// This block's half of the i-th pair of tiles. The order goes down a band before it moves along,
/// so that a band's 2048 rows stay in L2 while the weight streams past once.
struct TileCoord {
  int row, tile;

  __device__ TileCoord(const Sizes& sizes, unsigned i) {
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

/// A stage of the ring. `count` runs on from the kernel's start, which gives the barriers' parity.
struct Stage {
  Address memory;
  unsigned count = 0;

  __device__ Address hidden() const { return memory + count % stages * stage_bytes; }
  __device__ Address weight() const { return hidden() + box_bytes; }
  __device__ Barrier full() const { return {memory + barriers_offset + count % stages * 16}; }
  __device__ Barrier empty() const { return {full().at + 8}; }
  __device__ unsigned parity() const { return count / stages % 2; }
};

__device__ void produce(const Maps& maps, const Sizes& sizes, Stage stage) {
  const int rank = blockIdx.x % 2;
  each_tile(sizes, [&](int i) {
    const auto [row, tile] = TileCoord(sizes, i);
#pragma unroll 1
    for (int step = 0; step < sizes.steps; ++step, ++stage.count) {
      stage.empty().wait(stage.parity() ^ 1);
      stage.full().arrive_expect_tx(stage_bytes);
      tma_load(stage.hidden(), maps.hidden, step * tile_k, row, stage.full());
      tma_load_multicast(stage.weight() + rank * box_bytes, maps.weight, step * tile_k,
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

  __device__ static float& at(Accumulator& acc, int i) {
    return acc.d[i / 2 * 4 + 2 * Half + i % 2];
  }

  TileRow() = default;
  /// This runs during the main loop, which hides the latency of its loads.
  __device__ TileRow(const Sizes& sizes, const ExpScratch& scratch, int warp_row, int tile)
      : row(warp_row + 8 * Half + threadIdx.x % 32 / 4), real(row < sizes.rows) {
    if (!real) return;
    entry = scratch.first_entry[Index{row} * sizes.tiles + tile];
    offset = scratch.shift[row];
  }

  /// This is called while the last wgmma runs, for the same reason.
  __device__ void look_ahead(const ExpScratch& scratch) {
    if (entry >= 0) following = scratch.next_entry[Index{row} * scratch.slots + (entry >> 8)];
  }

  /// Moves the slots' logits to `captured`, and leaves -inf. Registers cannot be indexed, so each
  /// is compared with the slot's column.
  __device__ void capture(Accumulator& acc, const ExpScratch& scratch) {
    while (entry >= 0) {
      const Index slot = Index{row} * scratch.slots + (entry >> 8);
      const int column = entry & 255;
      entry = following;
      look_ahead(scratch);
      const int own = column / 2 % 4 == threadIdx.x % 4 ? column / 8 * 2 + column % 2 : -1;
      float logit = 0;
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        logit = i == own ? at(acc, i) : logit;
        at(acc, i) = i == own ? -infinity<float>() : at(acc, i);
      }
      if (own >= 0) scratch.captured[slot] = logit;
    }
    __syncwarp();
  }

  /// All tiles of a row share one offset if they can. A tile whose largest value lies more than
  /// 2^56 from it would leave the range of bf16, so it takes its own, and solve_rows() rescales it.
  __device__ void choose_offset(Accumulator& acc, float to_exponent) {
    float maxima[4]{at(acc, 0), at(acc, 1), at(acc, 2), at(acc, 3)};
#pragma unroll
    for (int i = 4; i < 64; ++i) maxima[i % 4] = fmaxf(maxima[i % 4], at(acc, i));
    float tile_max = fmaxf(fmaxf(maxima[0], maxima[1]), fmaxf(maxima[2], maxima[3]));
    tile_max = fmaxf(tile_max, __shfl_xor_sync(~0U, tile_max, 1));
    tile_max = fmaxf(tile_max, __shfl_xor_sync(~0U, tile_max, 2)) * to_exponent;
    if (!(fabsf(tile_max - offset) <= 56))
      offset = tile_max == -infinity<float>() ? 0 : ceilf(tile_max);
  }

  /// Of four neighbouring accumulators two are this row's. Returns their exponentials as two bf16.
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
struct WarpRows {
  int first_row = 0, tile = -1;
  TileRow<0> upper;
  TileRow<1> lower;

  /// Masks the slots and the columns past the vocabulary, and chooses the offsets.
  __device__ void prepare(Accumulator& acc, const Sizes& sizes, const ExpScratch& scratch) {
    if (const int real = sizes.vocab - tile * tile_columns; real < tile_columns) {
      const int own = real - static_cast<int>(threadIdx.x % 4 * 2);
#pragma unroll
      for (int i = 0; i < 128; ++i) {
        if (i / 4 * 8 + i % 2 >= own) acc.d[i] = -infinity<float>();
      }
    }
    upper.capture(acc, scratch);
    lower.capture(acc, scratch);
    upper.choose_offset(acc, scratch.to_exponent);
    lower.choose_offset(acc, scratch.to_exponent);
  }

  /// Exponentiates a box of 64 columns, and sends it through `staging_tile` to `out` unless that is
  /// null.
  __device__ void send(int box, const float* acc, float to_exponent, Address staging_tile,
                       const CUtensorMap* out) {
    std::uint32_t pairs[4][4];
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      pairs[j / 2][j % 2 * 2] = upper.exponentiate(acc + 4 * j, to_exponent);
      pairs[j / 2][j % 2 * 2 + 1] = lower.exponentiate(acc + 4 * j, to_exponent);
    }
    if (out == nullptr) return;
    const int lane = threadIdx.x % 32;
    if (lane == 0) tma_store_wait<1>();
    __syncwarp();
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      stmatrix_x4(staging_tile + lane % 16 * 128 + ((2 * j + lane / 16) ^ lane % 8) * 16, pairs[j]);
    }
    fence_async_proxy();
    __syncwarp();
    if (lane == 0) tma_store(*out, tile * tile_columns + 64 * box, first_row, staging_tile);
  }
};

/// The consumers' main loop. A tile leaves in four boxes of 64 columns, and a warp has staging
/// memory for two. It keeps the other two in registers, and sends them during the next tile's
/// wgmma.
__device__ void consume(const Maps& maps, const Sizes& sizes, const ExpScratch& scratch,
                        Stage stage) {
  // The shuffle shows the compiler that `warp` is uniform, so addresses use uniform registers.
  const int warp = __shfl_sync(~0U, threadIdx.x / 32 - 4, 0), lane = threadIdx.x % 32;
  const Address staging = stage.memory + stages * stage_bytes + warp * 2 * staging_tile_bytes;
  const auto release_previous = [&] {
    if (lane < 2) Stage{stage.memory, stage.count - 1}.empty().arrive_remote(lane);
  };
  WarpRows warp_rows;
  const auto send = [&](int box, const float* acc) {
    warp_rows.send(box, acc, scratch.to_exponent, staging + box % 2 * staging_tile_bytes,
                   sizes.stores ? &maps.out : nullptr);
    if (box < 3) return;
    warp_rows.upper.finish(sizes, scratch, warp_rows.tile);
    warp_rows.lower.finish(sizes, scratch, warp_rows.tile);
  };
  // By these steps the staging memory has drained, and the next tile's loads still have time.
  const int last = sizes.steps - 1, third = min(3, last / 4), fourth = min(7, last / 2);

  Accumulator acc{};
  float kept[64]{};
  each_tile(sizes, [&](int i) {
    for (int step = 0; step <= last; ++step, ++stage.count) {
      stage.full().wait(stage.parity());
      acc.multiply(stage.hidden() + warp / 4 * (box_bytes / 2), stage.weight(), step > 0);
      Accumulator::wait_for_earlier();
      if (step > 0) release_previous();
      if (step == third && warp_rows.tile >= 0) send(2, kept);
      if (step != fourth) continue;
      if (warp_rows.tile >= 0) send(3, kept + 32);
      const auto [first_row, tile] = TileCoord(sizes, i);
      const int row = first_row + 16 * warp;
      warp_rows = {row, tile, {sizes, scratch, row, tile}, {sizes, scratch, row, tile}};
    }
    warp_rows.upper.look_ahead(scratch);
    warp_rows.lower.look_ahead(scratch);
    acc.wait();
    release_previous();

    warp_rows.prepare(acc, sizes, scratch);
    send(0, acc.d);
    send(1, acc.d + 32);
#pragma unroll
    for (int k = 0; k < 64; ++k) kept[k] = acc.d[64 + k];
  });
  send(2, kept);
  send(3, kept + 32);
  if (lane == 0) tma_store_wait<0>();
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
    stage.empty().init(2 * consumer_warps);  // Both blocks read what either loads.
    fence_async_proxy();
  }
  sync_cluster();
  wait_for_prior_grid();
  if (threadIdx.x < 128) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (threadIdx.x == 0) produce(maps, sizes, {start});
    __syncwarp();
    sync_cluster();  // Neither block may exit while the other still signals it.
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    consume(maps, sizes, scratch, {start});
    __syncwarp();
    sync_cluster();
  }
#endif
}

/// Describes a bf16 matrix to TMA, in boxes of `box_rows` × 64. Boxes may hang over the
/// edge: they read zeros there, and write nothing.
CUtensorMap map_of(const Rows& matrix, Index rows, Index columns, unsigned box_rows) {
  static const auto encode =
      runtime::driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  const cuuint64_t sizes[]{static_cast<cuuint64_t>(columns), static_cast<cuuint64_t>(rows)};
  const cuuint64_t row_bytes = 2 * (rows > 1 ? matrix.row_stride : round_up(columns, 8));
  const cuuint32_t box[]{tile_k, box_rows}, steps[]{1, 1};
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
  const Maps maps{map_of(args.hidden, args.rows, args.hidden_size, 128),
                  map_of(args.weight, args.vocab, args.hidden_size, 128),
                  args.out ? map_of(args.out, args.rows, args.vocab, 16) : CUtensorMap{}};
  const Sizes sizes{static_cast<int>(args.rows),
                    static_cast<int>(args.vocab),
                    static_cast<int>(ceil_div(args.hidden_size, tile_k)),
                    static_cast<int>(ceil_div(args.rows, 2 * tile_rows)),
                    static_cast<int>(args.tiles()),
                    static_cast<bool>(args.out)};
  const int clusters =
      std::min(runtime::gpu(stream.device()).sm_count / 2, sizes.pairs * sizes.tiles);
  launch_clusters(stream, exp_gemm_kernel, {clusters, 2, threads, shared_bytes}, maps, sizes,
                  scratch);
}

}  // namespace fusel::kernels
