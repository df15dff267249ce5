// The kernels before and after the GEMM of head_gemm.h, for labels, a top k or log_probs(). Each
// has a block for every row.

#include <fusel/losses/kernels/hopper/merged_tiles.cuh>
#include <fusel/losses/kernels/hopper/quantized_team.cuh>
#include <fusel/losses/kernels/math/log_probs_row.h>
#include <fusel/losses/kernels/math/row_program.h>
#include <fusel/tensor/backend/cuda/cluster.cuh>

namespace fusel::kernels {
namespace {

constexpr int threads = 128;

constexpr int tile_columns = HeadGemm::tile_columns;

__device__ Slots<float> shared_slots(const RowLoss& loss) {
  extern __shared__ __align__(16) std::byte memory[];
  return {memory, loss.top_k.k};
}

/// A Team (row_program.h) over a row of exponentials. The gradient outside the slots is r · E for
/// one number r, so write() only has to find r, and patch() makes the same true of the slots.
class ExpTeam {
 public:
  /// `origin` is the highest of the row's tiles.
  __device__ ExpTeam(const HeadGemm& head, RowId id, float origin)
      : head_(head),
        row_(id.chunk),
        out_(static_cast<BFloat16*>(head.out[id].data)),
        origin_(origin) {}

  __device__ static ThreadBlock group() { return {}; }
  __device__ static bool reports() { return threadIdx.x == 0; }
  __device__ static bool owns(int /*column*/) { return true; }

  /// Of the corrections this path has only the softcap, whose derivative is in E already.
  template <class Terms, class F>
  __device__ void write(Terms, bool /*kept*/, F f, const GradCorrections<float>&) {
    // The slots' gradients are stored divided by r, so an r near 0 goes into the row itself.
    const float at_origin = f(origin_, 0.F);
    const bool tiny = fabsf(at_origin) < 0x1p-90F;
    r_ = tiny ? 1 : at_origin;
    if (threadIdx.x == 0) head_.row_factors[row_] = r_;
    rescale([&](int tile) {
      const float own = head_.sums.origin[row_ * head_.tiles + tile];
      const float exponent = rintf((own - origin_) * head_.to_exponent() / head_.scale);
      return (own == -infinity<float>() ? 1 : exp2f(exponent)) * (tiny ? at_origin : 1);
    });
  }

  __device__ void patch(int column, float value) const { out_[column] = BFloat16(value / r_); }

 private:
  /// Multiplies each tile by factor_of(tile). As a rule all factors are 1, and it touches nothing;
  /// a power of 2 adds no rounding.
  template <class F>
  __device__ void rescale(F factor_of) const {
    for (int first = threadIdx.x / 32 * 32; first < head_.tiles; first += threads) {
      const float own = first + Warp::lane() < head_.tiles ? factor_of(first + Warp::lane()) : 1;
      for (unsigned left = __ballot_sync(~0U, own != 1); left != 0; left &= left - 1) {
        const int tile = __ffs(left) - 1;
        const float factor = __shfl_sync(~0U, own, tile);
        BFloat16* run = out_ + (first + tile) * tile_columns + Warp::lane() * 8;
        float values[8]{};
        if (factor != 0) widen<float, 8>(values, run);
#pragma unroll
        for (float& value : values) value *= factor;
        narrow<8>(run, values);
      }
    }
  }

  const HeadGemm& head_;
  Index row_;
  BFloat16* out_;
  float origin_, r_ = 1;
};

/// Links a row's slots into one list for each tile of the vocabulary, which the GEMM's epilogue
/// walks. For exponentials it also chooses the row's origin, from the logit z of the first slot:
///
///   row_factors[row] = floor(z / (T ln 2))
__global__ void __launch_bounds__(threads)
    prepare_rows(const __grid_constant__ RowLoss loss, const __grid_constant__ HeadGemm head) {
  wait_for_prior_grid();
  const Index row = blockIdx.x;
  const RowId id = loss.chunk[row];
  int* first = head.lists.first + row * head.tiles;
  for (int tile = threadIdx.x; tile < head.tiles; tile += threads) first[tile] = -1;

  const Slots<float> slots = shared_slots(loss);
  slots.load(ThreadBlock{}, loss, id);
  slots.each(ThreadBlock{}, slots.k + 1, [&](int i) {
    head.lists.next[row * head.lists.slots + i] =
        atomicExch(first + slots.id[i] / tile_columns, SlotLists::entry(i, slots.id[i]));
  });
  if (head.row_factors == nullptr) return;

  const int column = max(slots.id[0], 0);
  float x = Row<float, 8, ThreadBlock>{row, head.hidden_size, {}}.sum(
      [](float x, float w) { return x * w; }, head.hidden[id], head.weight[{column, 0}]);
  if (head.bias != nullptr) x += head.bias[column];
  if (const float cap = head.softcap / head.scale; cap > 0) x = cap * tanhf(x / cap);
  // It is rounded down, so that a confident label stays the largest and its small loss stays exact.
  if (threadIdx.x == 0) head.row_factors[row] = floorf(x * head.to_exponent());
}

/// Merges a row's sums, and does with them what the row kernel would.
template <bool Quantized>
__global__ void __launch_bounds__(threads)
    finish_rows(const __grid_constant__ RowLoss loss, const __grid_constant__ HeadGemm head) {
  wait_for_prior_grid();
  const Index row = blockIdx.x;
  const RowContext<float> context(loss, loss.chunk[row]);
  const Slots<float> slots = shared_slots(loss);
  slots.load(ThreadBlock{}, loss, context.id);
  slots.read_logits(ThreadBlock{},
                    [&](int i) { return head.lists.logits[row * head.lists.slots + i]; });
  const MergedTiles sums(head, row, slots);
  auto team = [&] {
    if constexpr (Quantized) {
      return QuantizedTeam<false>(head, head, row);
    } else {
      return ExpTeam(head, context.id, sums.rest.max);
    }
  }();
  if (loss.target == Target::ids) {
    const int argmax = loss.log_probs.values ? sums.argmax() : -1;
    return finish_log_probs(team, loss, context.id, slots, sums.entropy(true), argmax);
  }
  slots.summarize(ThreadBlock{}, loss, context.id);
  const SparseSolution<float> solution = solve_sparse_row(team, ThreadBlock{}, loss, context, slots,
                                                          sums.rest, sums.stats(loss.objective));
  if (loss.gradient) write_sparse_gradient(team, loss, context, slots, solution);
}

}  // namespace

void sparse_head_loss(Stream stream, const RowLoss& loss, const HeadGemm& student) {
  const runtime::DeviceScope scope(stream.device());
  const bool quantized = student.row_factors == nullptr;
  const Clusters rows{student.rows, 1, threads, Slots<float>::bytes(loss.top_k.k)};
  launch_clusters(stream, prepare_rows, rows, loss, student);
  (quantized ? quantized_gemm : exp_gemm)(stream, student);
  launch_clusters(stream, quantized ? finish_rows<true> : finish_rows<false>, rows, loss, student);
}

}  // namespace fusel::kernels
