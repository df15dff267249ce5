// E = 2^(to_exponent · x - offset), for x = X · Wᵀ with X [rows, H] and W [V, H] in bf16, as an
// epilogue of hopper_gemm.cuh. Under a softcap, E is stored times the cap's derivative. head_gemm.h
// says what else it finds, and why.

#include <fusel/losses/kernels/hopper/head_epilogue.cuh>

namespace fusel::kernels {
namespace {

using namespace hopper;

/// `Peaks` asks for the argmax and the entropy's sum.
template <int Half, bool Peaks, bool Capped>
struct ExpRow : TileRow<Half> {
  float offset = 0, sum = 0;
  float moment = 0, max = 0;
  int argmax = 0, argmax_in_box = 0;

  __device__ void start(const HeadGemm& head, TileCoord place) {
    TileRow<Half>::start(head, place);
    offset = this->row < head.rows ? head.row_factors[this->row] : 0;
  }

  /// All tiles of a row share one offset if they can. A tile whose largest value lies more than
  /// 2^56 from it would leave the range of bf16, so it takes its own, and is rescaled afterwards.
  __device__ void choose_offset(Accumulator& acc, float to_exponent) {
    max = this->maximum(acc);
    // At -1e30 a rounding is larger than any exponent, and this way it makes the tile vanish.
    const float highest = __fmul_rz(max, to_exponent);
    if (!(fabsf(highest - offset) <= 56))
      offset = highest == -infinity<float>() ? 0 : ceilf(highest);
    sum = moment = 0;
    argmax = argmax_in_box = tile_columns;
  }

  /// Of four neighbouring accumulators two are this row's, from `column` on. Returns their part of
  /// E. A box's columns come from the last to the first, so that the first of equal maxima wins.
  __device__ std::uint32_t exponentiate(const float* four, int column, const HeadArgs& args) {
    float e[2];
#pragma unroll
    for (int k = 1; k >= 0; --k) {
      const float x = four[2 * Half + k], exponent = fmaf(x, args.to_exponent, -offset);
      e[k] = fast_exp2(exponent);
      if (!Peaks) continue;
      moment = fmaf(e[k], fmaxf(exponent, -256), moment);  // The bound keeps 0 · -inf out.
      if (x == max) argmax_in_box = column + k;
    }
    if (column % 64 == 0) argmax = min(argmax, argmax_in_box);
    sum += e[0] + e[1];
#pragma unroll
    for (int k = 0; Capped && k < 2; ++k) {
      const float tanh = four[2 * Half + k] * args.inverse_cap;
      e[k] *= __saturatef(1 - tanh * tanh);
    }
    return BFloat16::pair(e[0], e[1]);
  }

  __device__ void finish(const HeadArgs& args, int tile) {
    const HeadGemm& head = args.head;
    const auto store = [&](float* field, float value) {
      store_sum(head, field, this->row, tile, value);
    };
    sum = over_quad(sum, Add{});
    store(head.sums.origin, sum == 0 ? -infinity<float>() : offset * args.from_exponent);
    store(head.sums.sum[0], sum);
    if (!Peaks) return;
    store(head.sums.moment[0], over_quad(moment, Add{}) * std::numbers::ln2_v<float>);
    store(head.sums.max, max * head.scale);
    const int column = over_quad(argmax + lane_column(), [](int a, int b) { return min(a, b); });
    store(head.sums.argmax, static_cast<float>(tile * tile_columns + column));
  }
};

/// A tile leaves in four boxes of 64 columns, and a warp has staging memory for two. It keeps the
/// other two in registers, and sends them during the next tile's wgmma.
template <bool Peaks, bool Capped>
struct Exponentials {
  const HeadArgs& args;
  const GemmSizes& sizes;
  TileWriter writer;
  // By these steps the staging memory has drained, and the next tile's loads still have time.
  int third = min(3, (sizes.steps - 1) / 4), fourth = min(7, (sizes.steps - 1) / 2);
  int first_row = 0, tile = -1;
  ExpRow<0, Peaks, Capped> upper{};
  ExpRow<1, Peaks, Capped> lower{};
  float kept[64]{};

  __device__ static WeightBox weight_box(const HeadArgs& args, int tile, int half) {
    return head_weight_box(args, tile, half);
  }

  template <class Place>
  __device__ void overlap(int step, Place place) {
    if (step == third && tile >= 0) send(2, kept);
    if (step != fourth) return;
    if (tile >= 0) send(3, kept + 32);
    const TileCoord next = place();
    first_row = next.row;
    tile = next.tile;
    upper.start(args.head, next);
    lower.start(args.head, next);
  }

  __device__ void before_last_wait() {
    upper.look_ahead(args.head.lists);
    lower.look_ahead(args.head.lists);
  }

  template <class Place>
  __device__ void take(Accumulator& acc, Place) {
    finish_logits<Capped>(acc, args, tile);
    upper.capture(acc, args.head);
    lower.capture(acc, args.head);
    upper.choose_offset(acc, args.to_exponent);
    lower.choose_offset(acc, args.to_exponent);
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
    for (int j = 7; j >= 0; --j) {
      const int column = 64 * box + 8 * j;
      pairs[j / 2][j % 2 * 2] = upper.exponentiate(sums + 4 * j, column, args);
      pairs[j / 2][j % 2 * 2 + 1] = lower.exponentiate(sums + 4 * j, column, args);
    }
    if (args.head.out)
      writer.send(box % 2, pairs, args.out, first_row, tile * tile_columns + 64 * box);
    if (box < 3) return;
    upper.finish(args, tile);
    lower.finish(args, tile);
  }
};

template <bool Peaks, bool Capped>
__global__ void __launch_bounds__(gemm_threads, 1)
    exp_gemm_kernel(const __grid_constant__ CUtensorMap hidden,
                    const __grid_constant__ HeadArgs args, const GemmSizes sizes) {
  run_gemm<Exponentials<Peaks, Capped>>(hidden, args, sizes);
}

}  // namespace

void exp_gemm(Stream stream, const HeadGemm& head) {
  const std::array kernels{exp_gemm_kernel<false, false>, exp_gemm_kernel<false, true>,
                           exp_gemm_kernel<true, false>, exp_gemm_kernel<true, true>};
  launch_head_gemm(stream, kernels[2 * (head.sums.max != nullptr) + (head.softcap > 0)], head);
}

}  // namespace fusel::kernels
