// Two heads whose logits differ by little more than a code's step lose their gradient to that
// rounding. Such a chunk is done again as Path::chunked would do it, from f32 logits:
//
//   Z = scale · X · Wᵀ          [C / 4, V] for each side, over the teacher's spent [C, V] codes
//   loss, dZ = row kernel(Z)    they replace what the codes gave
//
// Only the device knows whether that is needed, and the host must not wait to be told. So these
// kernels are always launched, and as a rule return at once. That rules out cuBLAS.

#include <fusel/losses/kernels/cuda/head_epilogue.cuh>
#include <fusel/tensor/backend/cuda/group.cuh>

namespace fusel::kernels {
namespace {

using namespace hopper;

__device__ Index redone_so_far = 0;

/// One block sets `redo` if the rows' margins add up to less than 0.
__global__ void decide_kernel(const RedoCheck check, const int rows) {
  wait_for_prior_grid();
  double total = 0;
  for (int row = threadIdx.x; row < rows; row += blockDim.x) total += check.margins[row];
  total = ThreadBlock::all(total, Add{});
  if (threadIdx.x != 0) return;
  *check.redo = total < 0 ? 1 : 0;
  if (total < 0) atomicAdd(reinterpret_cast<unsigned long long*>(&redone_so_far), 1);
}

struct LogitsArgs {
  CUtensorMap weight;
  float* out;
  Index row_stride;  // It has room for whole tiles.
  float scale;
  const int* only_if;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

struct F32Logits {
  const LogitsArgs& args;
  const GemmSizes& sizes;
  TileWriter writer;

  __device__ static WeightBox weight_box(const LogitsArgs& args, int tile, int half) {
    return {args.weight, tile * tile_columns + half * 128};
  }

  template <class Place>
  __device__ void take(const Accumulator& acc, Place place) const {
    const TileCoord own = place();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = own.row + 8 * half + threadIdx.x % 32 / 4;
      if (row >= sizes.rows) continue;
      float* to = args.out + row * args.row_stride + own.tile * tile_columns + lane_column();
#pragma unroll
      for (int j = 0; j < 32; ++j) {
        const float* pair = acc.d + 4 * j + 2 * half;
        *reinterpret_cast<float2*>(to + 8 * j) = {pair[0] * args.scale, pair[1] * args.scale};
      }
    }
  }

  template <class Place>
  __device__ static void overlap(int /*step*/, Place /*place*/) {}
  __device__ static void before_last_wait() {}
  __device__ static void flush() {}
};

#endif

__global__ void __launch_bounds__(gemm_threads, 1)
    logits_gemm_kernel(const __grid_constant__ CUtensorMap hidden,
                       const __grid_constant__ LogitsArgs args, const GemmSizes sizes) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  wait_for_prior_grid();
  if (*args.only_if != 0) run_gemm<F32Logits>(hidden, args, sizes);
#endif
}

RowSpans from_row(RowSpans x, Index first) {
  if (x) x.base = x.base.at(first * x.row_stride);
  return x;
}

/// Computes the logits of `count` rows of the chunk into `out`. The row kernel applies the softcap.
Source logits_gemm(Stream stream, const HeadGemm& head, Index first, Index count,
                   const RowSpans& out, const int* only_if) {
  const auto map = [&](const RowSpans& x, Index rows) {
    return map_of(x.base.data, rows, head.hidden_size, x.row_stride, 128);
  };
  const LogitsArgs args{map(head.weight, head.vocab), static_cast<float*>(out.base.data),
                        out.row_stride, head.scale, only_if};
  launch_gemm(stream, logits_gemm_kernel, map(from_row(head.hidden, first), count), args, count,
              head.hidden_size, head.tiles);
  return {.rows = out, .softcap = head.softcap};
}

}  // namespace

void redo_if_too_close(Stream stream, const RowLoss& loss, const HeadGemm& student,
                       const HeadGemm& teacher, RedoCheck check) {
  launch_clusters(stream, decide_kernel, {1, 1, 1024}, check, student.rows);
  const Index most = ceil_div(student.rows, RedoCheck::parts);
  RowSpans room = teacher.out;
  room.base.dtype = DType::f32;
  RowLoss part = loss;
  part.only_if = check.redo;
  for (Index first = 0; first < student.rows; first += most) {
    const Index count = std::min(most, student.rows - first);
    part.chunk = {loss.chunk.order, loss.chunk.first + first, count};
    part.student = logits_gemm(stream, student, first, count, room, check.redo);
    part.teacher = logits_gemm(stream, teacher, first, count, from_row(room, most), check.redo);
    part.gradient = from_row(loss.gradient, first);
    row_loss_on_gpu(stream, part);
  }
}

Index chunks_redone(Device device) {
  const runtime::DeviceScope scope(device);
  Index count = 0;
  runtime::check(cudaDeviceSynchronize(), "chunks_redone");
  runtime::check(cudaMemcpyFromSymbol(&count, redone_so_far, sizeof count), "chunks_redone");
  return count;
}

}  // namespace fusel::kernels
