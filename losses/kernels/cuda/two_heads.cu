// A divergence between two heads, from the quantized logits of head_gemm.h. It reads [rows, V] codes
// of each side, and writes the gradient in bf16 over the student's. Of full_row()'s three passes the
// first is done already, and if Σ s = -Σ p = -1 the other two are one.

#include <fusel/losses/kernels/cuda/cluster_reduce.cuh>
#include <fusel/losses/kernels/cuda/merged_tiles.cuh>
#include <fusel/losses/kernels/cuda/quantized_team.cuh>
#include <fusel/losses/kernels/math/row_program.h>

#include <cstdlib>

namespace fusel::kernels {
namespace {

struct RowStart {
  RowContext<float> context;
  FullRow<float> found;
};
static_assert(sizeof(RowStart) <= two_heads_scratch_bytes);

/// Merges both sides' sums. The grid has a block for each row.
__global__ void __launch_bounds__(128)
    start_rows(const __grid_constant__ RowLoss loss, const __grid_constant__ HeadGemm student,
               const __grid_constant__ HeadGemm teacher, RowStart* starts) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  wait_for_prior_grid();
  const Index row = blockIdx.x;
  const RowContext<float> context(loss, loss.chunk[row]);
  const int label = max(context.label, 0);
  const Pair<float> at_label{QuantizedLogits(student, row).at(label), QuantizedLogits(teacher, row).at(label)};
  const MergedTiles own(student, row, {nullptr, 0}), other(teacher, row, {nullptr, 0});
  FullRow<float> found{.q = Softmax<float>({own.rest.max, own.rest.soft_sum}),
                       .p = Softmax<float>({other.rest.max, other.rest.soft_sum}),
                       .hard_sum = own.rest.hard_sum,
                       .at_label = at_label,
                       .stats = own.stats(loss.objective)};
  if (loss.objective.metrics) found.stats.teacher_argmax = other.argmax();
  if (threadIdx.x == 0) starts[row] = {context, found};
#endif
}

/// The grid has a cluster of `blocks` for each row.
__global__ void __launch_bounds__(most_block_threads, 2)
    two_heads_kernel(const __grid_constant__ RowLoss loss, const __grid_constant__ HeadGemm student,
                     const __grid_constant__ HeadGemm teacher, const RowStart* starts, const int blocks) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  ClusterReduce<sizeof(Pair<float>)> reduce;
  reduce.open(blocks);
  wait_for_prior_grid();
  const Objective& objective = loss.objective;
  const QuantizedTeam<true> team(student, teacher, cluster_number(), blocks);
  const RowContext<float>& context = starts[cluster_number()].context;
  const FullRow<float>& found = starts[cluster_number()].found;
  const auto finish = [&](Pair<float> own) -> const GradCoefficients<float>& {
    reduce.await_peers(blocks);
    return reduce.all(own, Pair<float>{}, Add{}, blocks, {false}, [&](auto, Pair<float> total) {
      if (team.reports()) found.report_loss(loss, context, total.first);
      return found.coefficients(loss, context, total.second);
    });
  };

  with_divergence<float>(objective.divergence, objective.beta, [&](auto divergence) {
    if (divergence.traits().slope_jumps) return;  // The plan leaves it to f32 logits.
    const auto term = [=, q = found.q, p = found.p, rate = student.inv_temperature](float z, float t) {
      return divergence(p.at(t, rate), q.at(z, rate));
    };
    const bool one_pass = divergence.traits().slope_is_minus_p && loss.gradient;
    const GradCoefficients<float> coefs =
        one_pass ? found.coefficients(loss, context, -1) : finish(team.sum([=](float z, float t) {
          const Term<float> own = term(z, t);
          return Pair<float>{own.value, own.slope};
        }));
    if (!loss.gradient) return;
    float total = 0;
    const auto slope = [&](float z, float t) {
      const Term<float> own = term(z, t);
      total += own.value;
      return own.slope;
    };
    write_full_gradient(team, loss, context, found.q, term, slope, coefs, found.at_label);
    if (one_pass) finish({total, -1});
  });
#endif
}

}  // namespace

void two_heads_loss(Stream stream, const RowLoss& loss, const HeadGemm& student,
                    const HeadGemm& teacher, void* scratch) {
  const runtime::DeviceScope scope(stream.device());
  quantized_gemm(stream, teacher);
  quantized_gemm(stream, student);
  auto* starts = static_cast<RowStart*>(scratch);
  launch_clusters(stream, start_rows, {student.rows, 1, 128}, loss, student, teacher, starts);
  int blocks = 1, threads = 256;
  if (const char* x = std::getenv("TUNE_BLOCKS")) blocks = std::atoi(x);
  if (const char* x = std::getenv("TUNE_THREADS")) threads = std::atoi(x);
  launch_clusters(stream, two_heads_kernel, {student.rows, blocks, threads}, loss, student, teacher,
                  static_cast<const RowStart*>(starts), blocks);
}

}  // namespace fusel::kernels
