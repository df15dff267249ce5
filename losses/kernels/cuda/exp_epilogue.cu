// The kernels before and after the GEMM of exp_epilogue.h. Each has a block for every row.

#include <fusel/losses/kernels/exp_epilogue.h>
#include <fusel/losses/kernels/math/slots.h>
#include <fusel/tensor/backend/cuda/launch.cuh>

namespace fusel::kernels {
namespace {

constexpr int threads = 128, tile_columns = ExpEpilogue::tile_columns;
using BlockRow = Row<float, 8, ThreadBlock>;

__device__ Slots<float> shared_slots(const RowLoss& loss) {
  extern __shared__ __align__(16) std::byte memory[];
  return {memory, loss.top_k.k};
}

/// Links a row's slots into one list for each tile of the vocabulary, which the GEMM's epilogue
/// walks. It also chooses the row's offset, from the logit of the first slot:
///
///   shift[row] = floor(to_exponent · X[row] · W[id])
__global__ void __launch_bounds__(threads)
    prepare_rows(const __grid_constant__ RowLoss loss, const ExpEpilogue args,
                 const ExpScratch scratch) {
  wait_for_prior_grid();
  const Index row = blockIdx.x, tiles = args.tiles();
  const RowContext<float> context(loss, loss.chunk[row]);
  int* first_entry = scratch.first_entry + row * tiles;
  for (Index tile = threadIdx.x; tile < tiles; tile += threads) first_entry[tile] = -1;

  const Slots<float> slots = shared_slots(loss);
  // The slot of a repeated id is never captured but is read, so all slots start at 0.
  slots.load(ThreadBlock{}, loss, context.id,
             [&](int i, int) { return scratch.captured[row * scratch.slots + i] = 0; });
  slots.each(ThreadBlock{}, slots.k + 1, [&](int i) {
    scratch.next_entry[row * scratch.slots + i] =
        atomicExch(first_entry + slots.id[i] / tile_columns, ExpScratch::entry(i, slots.id[i]));
  });

  const float logit = BlockRow{row, args.hidden_size, {}}.sum(
      [](float x, float w) { return x * w; }, args.hidden[context.id],
      args.weight[{max(slots.id[0], 0), 0}]);
  // It is rounded down, so that a confident label stays the largest and its small loss stays exact.
  if (threadIdx.x == 0) scratch.shift[row] = floorf(logit * scratch.to_exponent);
}

/// Multiplies each tile of a row by factor_of(tile). As a rule all factors are 1, and it touches
/// nothing; a power of 2 adds no rounding.
template <class F>
__device__ void repair(BFloat16* row, int tiles, F factor_of) {
  for (int first = threadIdx.x / 32 * 32; first < tiles; first += threads) {
    const float own = first + Warp::lane() < tiles ? factor_of(first + Warp::lane()) : 1;
    for (unsigned left = __ballot_sync(~0U, own != 1); left != 0; left &= left - 1) {
      const int tile = __ffs(left) - 1;
      const float factor = __shfl_sync(~0U, own, tile);
      BFloat16* run = row + (first + tile) * tile_columns + Warp::lane() * 8;
      float values[8]{};
      if (factor != 0) widen<float, 8>(values, run);
#pragma unroll
      for (float& value : values) value *= factor;
      narrow<8>(run, values);
    }
  }
}

/// Merges a row's partial sums, and solves its slots as the row kernel would. The gradient outside
/// the slots is then r · E for one number r, so it makes that true of the whole row:
///
///   E[slot] = gradient[slot] / r,   X[row] *= r,   row_factors[row] = r
__global__ void __launch_bounds__(threads)
    solve_rows(const __grid_constant__ RowLoss loss, const ExpEpilogue args,
               const ExpScratch scratch) {
  wait_for_prior_grid();
  const Index row = blockIdx.x;
  const int tiles = args.tiles();
  const RowContext<float> context(loss, loss.chunk[row]);
  const Slots<float> slots = shared_slots(loss);
  slots.load(ThreadBlock{}, loss, context.id,
             [&](int i, int) { return scratch.captured[row * scratch.slots + i] * args.scale; });

  const ExpScratch::Partial* partials = scratch.partials + row * tiles;
  float offset = -infinity<float>(), sum = 0;
  for (int tile = threadIdx.x; tile < tiles; tile += threads) {
    if (partials[tile].sum != 0) offset = larger(offset, partials[tile].offset);
  }
  offset = ThreadBlock::all(offset, Larger{});
  const auto to_common = [&](int tile) {
    return partials[tile].sum == 0 ? 1 : exp2f(partials[tile].offset - offset);
  };
  for (int tile = threadIdx.x; tile < tiles; tile += threads)
    sum += partials[tile].sum * to_common(tile);
  sum = ThreadBlock::all(sum, Add{});

  const RestOfRow<float> rest{offset / scratch.to_exponent * args.scale, sum, sum};
  const Solution<float> solution = slots.solve(ThreadBlock{}, loss, context, rest, {});
  if (threadIdx.x == 0) report(loss, context, solution.hard_loss, solution.soft_loss, {});
  if (!args.out) return;

  // The slots' gradients are stored divided by r, so an r near 0 goes into the row itself.
  const float coef_exp = solution.coef_soft + solution.coef_hard;
  const bool folded = !(fabsf(coef_exp) < 0x1p-90F);
  const float r = folded ? coef_exp : 1;
  auto* out = static_cast<BFloat16*>(args.out[context.id].data);
  repair(out, tiles, [&](int tile) { return to_common(tile) * (folded ? 1 : coef_exp); });
  __syncthreads();
  slots.each(ThreadBlock{}, slots.k + 1,
             [&](int i) { out[slots.id[i]] = BFloat16(slots.gradient[i] / r); });
  const Span hidden = args.hidden[context.id];
  BlockRow{row, args.hidden_size, {}}.map(hidden, [=](float x) { return x * r; }, hidden);
  if (threadIdx.x == 0) args.row_factors[row] = r;
}

}  // namespace

void exp_epilogue_loss(Stream stream, const RowLoss& loss, const ExpEpilogue& args) {
  const runtime::DeviceScope scope(stream.device());
  const double inv_temperature = loss.top_k.k > 0 ? loss.objective.inv_temperature : 1;
  ExpScratch scratch{};
  scratch.slots = loss.top_k.k + 1;
  scratch.to_exponent = static_cast<float>(args.scale * inv_temperature * std::numbers::log2e);
  scratch.partials = static_cast<ExpScratch::Partial*>(args.scratch);
  scratch.first_entry = reinterpret_cast<int*>(scratch.partials + args.rows * args.tiles());
  scratch.next_entry = scratch.first_entry + args.rows * args.tiles();
  scratch.captured = reinterpret_cast<float*>(scratch.next_entry + args.rows * scratch.slots);
  scratch.shift = scratch.captured + args.rows * scratch.slots;

  const Clusters rows{args.rows, 1, threads, static_cast<Index>(Slots<float>::bytes(loss.top_k.k))};
  launch_clusters(stream, prepare_rows, rows, loss, args, scratch);
  exp_gemm(stream, args, scratch);
  launch_clusters(stream, solve_rows, rows, loss, args, scratch);
}

}  // namespace fusel::kernels
