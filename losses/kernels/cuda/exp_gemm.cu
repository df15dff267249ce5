// E = 2^(to_exponent · X · Wᵀ - offset), for X [rows, H] and W [V, H] in bf16, as an epilogue of
// hopper_gemm.cuh. It also sums each row of each tile, and takes the slots' logits aside;
// exp_epilogue.h says why.

#include <fusel/losses/kernels/exp_epilogue.h>
#include <fusel/tensor/backend/cuda/hopper_gemm.cuh>

namespace fusel::kernels {
namespace {

using namespace hopper;

struct Args {
  CUtensorMap weight, out;
  ExpScratch scratch;
  int vocab;
  bool stores;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int tile_columns = ExpEpilogue::tile_columns;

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
  __device__ TileRow(const GemmSizes& sizes, const ExpScratch& scratch, int warp_row, int tile)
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

  __device__ void finish(const GemmSizes& sizes, const ExpScratch& scratch, int tile) {
    sum += __shfl_xor_sync(~0U, sum, 1);
    sum += __shfl_xor_sync(~0U, sum, 2);
    if (real && threadIdx.x % 4 == 0)
      scratch.partials[Index{row} * sizes.tiles + tile] = {offset, sum};
  }
};

/// A tile leaves in four boxes of 64 columns, and a warp has staging memory for two. It keeps the
/// other two in registers, and sends them during the next tile's wgmma.
struct Exponentials {
  const Args& args;
  const GemmSizes& sizes;
  Outbox outbox;
  // By these steps the staging memory has drained, and the next tile's loads still have time.
  int third = min(3, (sizes.steps - 1) / 4), fourth = min(7, (sizes.steps - 1) / 2);
  int first_row = 0, tile = -1;
  TileRow<0> upper{};
  TileRow<1> lower{};
  float kept[64]{};

  __device__ static WeightBox weight_box(const Args& args, int tile, int half) {
    return {args.weight, tile * tile_columns + half * 128};
  }

  template <class Place>
  __device__ void overlap(int step, Place place) {
    if (step == third && tile >= 0) send(2, kept);
    if (step != fourth) return;
    if (tile >= 0) send(3, kept + 32);
    const TileCoord next = place();
    first_row = next.row;
    tile = next.tile;
    upper = {sizes, args.scratch, first_row, tile};
    lower = {sizes, args.scratch, first_row, tile};
  }

  __device__ void before_last_wait() {
    upper.look_ahead(args.scratch);
    lower.look_ahead(args.scratch);
  }

  /// Masks the slots and the columns past the vocabulary, and chooses the offsets.
  template <class Place>
  __device__ void take(Accumulator& acc, Place) {
    if (const int real = args.vocab - tile * tile_columns; real < tile_columns) {
      const int own = real - static_cast<int>(threadIdx.x % 4 * 2);
#pragma unroll
      for (int i = 0; i < 128; ++i) {
        if (i / 4 * 8 + i % 2 >= own) acc.d[i] = -infinity<float>();
      }
    }
    upper.capture(acc, args.scratch);
    lower.capture(acc, args.scratch);
    upper.choose_offset(acc, args.scratch.to_exponent);
    lower.choose_offset(acc, args.scratch.to_exponent);
    send(0, acc.d);
    send(1, acc.d + 32);
#pragma unroll
    for (int k = 0; k < 64; ++k) kept[k] = acc.d[64 + k];
  }

  __device__ void flush() {
    send(2, kept);
    send(3, kept + 32);
  }

  __device__ void send(int box, const float* sums) {
    std::uint32_t pairs[4][4];
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      pairs[j / 2][j % 2 * 2] = upper.exponentiate(sums + 4 * j, args.scratch.to_exponent);
      pairs[j / 2][j % 2 * 2 + 1] = lower.exponentiate(sums + 4 * j, args.scratch.to_exponent);
    }
    if (args.stores)
      outbox.send(box % 2, pairs, args.out, first_row, tile * tile_columns + 64 * box);
    if (box < 3) return;
    upper.finish(sizes, args.scratch, tile);
    lower.finish(sizes, args.scratch, tile);
  }
};

#endif

__global__ void __launch_bounds__(gemm_threads, 1)
    exp_gemm_kernel(const __grid_constant__ CUtensorMap hidden, const __grid_constant__ Args args,
                    const GemmSizes sizes) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  run_gemm<Exponentials>(hidden, args, sizes);
#endif
}

}  // namespace

void exp_gemm(Stream stream, const ExpEpilogue& e, const ExpScratch& scratch) {
  const auto map = [](const Rows& x, Index rows, Index columns, unsigned box_rows) {
    return x ? map_of(x.base.data, rows, columns, x.row_stride, box_rows) : CUtensorMap{};
  };
  const Args args{.weight = map(e.weight, e.vocab, e.hidden_size, 128),
                  .out = map(e.out, e.rows, e.vocab, 16),
                  .scratch = scratch,
                  .vocab = static_cast<int>(e.vocab),
                  .stores = static_cast<bool>(e.out)};
  launch_gemm(stream, exp_gemm_kernel, map(e.hidden, e.rows, e.hidden_size, 128), args, e.rows,
              e.hidden_size, e.tiles());
}

}  // namespace fusel::kernels
