// A sparse loss without a gradient reads each logit once, so no block need hold a row. One kernel
// sums the exponentials of small parts of the rows, straight from registers. A second solves each
// row's slots. Apart, the first has few registers and no long prologue, and so keeps memory busy.

#include <fusel/losses/kernels/math/row_program.h>
#include <fusel/tensor/backend/cuda/launch.cuh>
#include <fusel/tensor/detail/impl.h>

namespace fusel::kernels {
namespace {

constexpr int threads = 128, warps = threads / 32, loads = 8;
using State = SoftmaxState<float>;

struct Parts {
  unsigned count;  // in a row
  State* states;   // [rows, count, warps]
};

/// The 16 bytes from this column on, with -inf outside the row.
template <class E>
__device__ __noinline__ uint4 padded_run(const E* row, int column, int vocab) {
  Vector<E, 16 / sizeof(E)> run;
  for (E& z : run.lanes) z = convert<E>(-infinity<float>());
  if (column >= vocab) return bit_cast<uint4>(run);
  each<16 / sizeof(E)>([&](int k) {
    if (column + k >= 0 && column + k < vocab) run.lanes[k] = row[column + k];
  });
  return bit_cast<uint4>(run);
}

/// states[row, part, warp] = the softmax state of a warp's columns, but for the slots. A block
/// takes 16 KiB. The last comes first, as L2 still has the end of what the kernel before has
/// written.
template <class E>
__global__ void __launch_bounds__(threads, 8)
    sum_parts(const __grid_constant__ RowLoss args, const Parts parts) {
  constexpr int width = 16 / sizeof(E), columns = threads * loads * width;
  __shared__ unsigned taken[columns / 32];  // a bit for each column
  for (int i = threadIdx.x; i < columns / 32; i += threads) taken[i] = 0;
  __syncthreads();
  wait_for_prior_grid();
  const unsigned number = gridDim.x - 1 - blockIdx.x;
  const RowId id = args.chunk[number / parts.count];
  if (args.weight<float>(id) == 0) return;

  // Parts start where the row is aligned.
  const E* row = static_cast<const E*>(args.student.rows[id].data);
  const int lead = reinterpret_cast<std::uintptr_t>(row) / sizeof(E) % width,
            first = number % parts.count * columns - lead;
  const auto offset_of = [](int i) -> unsigned { return (i * threads + threadIdx.x) * width; };
  const unsigned whole_runs = max(0, args.vocab - width + 1);  // Those start below this column.
  const auto* from = reinterpret_cast<const uint4*>(row + first) + threadIdx.x;
  uint4 runs[loads];
  each<loads>([&](int i) {
    const int column = first + offset_of(i);
    runs[i] = static_cast<unsigned>(column) < whole_runs ? __ldcs(from + i * threads)
                                                         : padded_run(row, column, args.vocab);
  });

  if (const int i = threadIdx.x; i < args.top_k.k + (args.objective.hard_weight != 0 ? 1 : 0)) {
    const int column = i < args.top_k.k ? args.top_k.slot(id, i).id : args.labels[id.batch];
    const unsigned at = column - first;
    if (column >= 0 && at < columns) atomicOr(taken + at / 32, 1U << at % 32);
  }
  __syncthreads();

  const MergeStates<float> merge{sparse_inv_temperature<float>(args)};
  State state;
  each<loads>([&](int i) {
    float z[width];
    const auto run = bit_cast<Vector<E, width>>(runs[i]);
    widen<float, width>(z, run.lanes);
    const unsigned bits = taken[offset_of(i) / 32] >> offset_of(i) % 32 & ((1U << width) - 1);
    if (bits != 0) each<width>([&](int k) { z[k] = bits >> k & 1 ? -infinity<float>() : z[k]; });
    state = merge.with(state, Tile<float, width>{0, 0, width}, z);
  });
  state = merge.all(Warp{}, state);
  if (Warp::lane() == 0) parts.states[Index{number} * warps + threadIdx.x / 32] = state;
}

struct FirstLane {
  __device__ static bool reports() { return threadIdx.x == 0; }
};

/// A warp takes a row. All that it reads before its wait is older than sum_parts(), whose blocks
/// have waited for that.
__global__ void __launch_bounds__(32)
    solve_rows(const __grid_constant__ RowLoss args, const Parts parts) {
  extern __shared__ __align__(16) std::byte memory[];
  const RowContext<float> context(args, args.chunk[blockIdx.x]);
  const Slots<float> slots(memory, args.top_k.k);
  if (context.weight != 0) {
    slots.gather(Warp{}, args, context.id);
    slots.summarize(Warp{}, args, context.id);
  }
  wait_for_prior_grid();
  if (context.weight == 0)
    return skip_row<float, 1>(Warp{}, args, context.id, FirstLane::reports(), 0, 0);

  const MergeStates<float> merge{sparse_inv_temperature<float>(args)};
  const Index count = parts.count * warps;
  State state;
  for (Index i = threadIdx.x; i < count; i += 32)
    state = merge(state, parts.states[blockIdx.x * count + i]);
  state = merge.all(Warp{}, state);
  solve_sparse_row<float>(FirstLane{}, Warp{}, args, context, slots,
                          {state.max, state.sum_exp, state.sum_exp}, {});
}

}  // namespace

bool launch_loss_alone(Stream stream, const RowLoss& args) {
  const Objective& o = args.objective;
  const Span z = args.student.rows.base;
  const bool one_pass = !args.has_full_teacher() && args.target != Target::ids && !args.gradient &&
                        o.smoothing == 0 && !o.metrics &&
                        (o.hard_weight == 0 || o.inv_temperature == 1);
  if (!one_pass || !z || z.stride != 1 || args.student.unfinished() || args.compute != DType::f32 ||
      args.top_k.k >= threads)
    return false;
  const Index count = ceil_div((args.vocab + 7) * size_of(z.dtype), threads * loads * 16);
  const Storage states(args.chunk.count * count * warps * sizeof(State), stream.device());
  const Parts parts{static_cast<unsigned>(count), reinterpret_cast<State*>(states.data)};
  launch_clusters(stream,
                  z.dtype == DType::f32    ? sum_parts<float>
                  : z.dtype == DType::bf16 ? sum_parts<BFloat16>
                                           : sum_parts<Float16>,
                  {args.chunk.count * count, 1, threads}, args, parts);
  launch_clusters(stream, solve_rows, {args.chunk.count, 1, 32, Slots<float>::bytes(args.top_k.k)},
                  args, parts);
  return true;
}

}  // namespace fusel::kernels
