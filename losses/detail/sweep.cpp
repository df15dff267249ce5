#include <fusel/autograd/grad_mode.h>
#include <fusel/losses/detail/head.h>
#include <fusel/losses/detail/sweep.h>
#include <fusel/losses/kernels/bookkeeping.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/views.h>
#include <fusel/tensor/backend/launch.h>
#include <fusel/tensor/factories.h>

namespace fusel::losses {
namespace {

using kernels::ceil_div;
using kernels::Chunk;
using kernels::RowLoss;
using Holds = HeadChunks::Holds;

/// The rows with the counted ones first, so that no product is spent on the others. Finding them is
/// a loss's one wait for the device.
struct Order {
  explicit Order(const Problem& p) : list(empty({p.rows}, DType::i64, p.device)) {
    using kernels::PackRows;
    const Tensor summary = empty({PackRows::size}, DType::f64, p.device);
    launch(p.device, {1, p.rows, p.compute},
           PackRows{span(p.plan.weights), static_cast<Index*>(list.data_ptr()),
                    static_cast<double*>(summary.data_ptr())});
    const std::vector<double> found = summary.to_vector<double>();
    counted = static_cast<Index>(found[PackRows::counted]);
    heaviest = found[PackRows::heaviest];
    total = found[PackRows::total];
  }

  Chunk chunk(Index first, Index count) const {
    return {counted < list.numel() ? static_cast<const Index*>(list.data_ptr()) : nullptr, first,
            count};
  }
  Chunk skipped() const { return chunk(counted, list.numel() - counted); }

  Tensor list;
  Index counted = 0;
  double heaviest = 0, total = 0;
};

/// The roundings of a few rows' gradients do not average out, and they would leave most of the
/// Hopper product's tile idle.
Holds what_to_hold(const Problem& p, Index counted, bool learns) {
  if (counted < 32) return Holds::logits_and_wide_gradient;
  if (!fits_exponentials(p) || std::min(counted, p.chunk_rows.value_or(counted)) < 128)
    return Holds::logits;
  return learns ? Holds::exponentials : Holds::nothing;
}

/// Each chunk reads and writes the whole weight gradient, so on a GPU fewer than about 1024 rows
/// leave that product bound by memory. Exponentials take half the room of logits, and so get twice
/// the rows. Chunks are then evened out, in whole tiles of a product.
Index rows_in_chunk(const Problem& p, Index counted, bool exponentials) {
  if (p.chunk_rows || counted == 0) return std::min(p.chunk_rows.value_or(0), counted);
  const Index usual = exponentials         ? 2048
                      : p.device.is_cuda() ? 1024
                                           : 256,
              tile = exponentials ? 256 : 128;
  const Index most = std::clamp((usual << 18) / p.vocab / tile * tile, tile, usual);
  return std::min(kernels::round_up(ceil_div(counted, ceil_div(counted, most)), tile), counted);
}

/// The size of a typical row's largest gradient. A head's bf16 gradient of logits is stored in this
/// unit: the labels' entries, alike in every row, are then near -1 and round without a common bias.
double gradient_unit(const Problem& p, const Order& order) {
  if (p.student.values.dtype() != DType::bf16) return 1;
  const kernels::Objective& o = p.objective;
  const double hard = o.hard_weight * (1 - o.smoothing);
  const double term = hard != 0 ? hard : o.soft_weight * o.inv_temperature;
  const double divisor = p.reduction == Reduction::mean ? p.divisor.value_or(order.total) : 1;
  const double unit = term * order.heaviest / divisor;
  return std::abs(unit) > 1e-20 && std::abs(unit) < 1e20 ? unit : 1;
}

void sweep_chunks(const Problem& p, const SweepOptions& options, RowLoss args, Swept& swept) {
  const Order order(p);
  args.chunk = order.skipped();
  kernels::row_loss(p.device, args);

  const bool learns = options.wanted != Wanted{};
  const Holds holds = what_to_hold(p, order.counted, learns);
  const bool exponentials = holds == Holds::exponentials || holds == Holds::nothing;
  const Index chunk_rows = rows_in_chunk(p, order.counted, exponentials);
  std::optional<HeadChunks> student, teacher;
  std::optional<HeadGradients> gradients;
  if (p.teacher.is_head()) teacher.emplace(p.teacher, p.vocab, chunk_rows);
  if (p.student.is_head()) student.emplace(p.student, p.vocab, chunk_rows, holds);
  if (student && learns) {
    const double unit = gradient_unit(p, order);
    gradients.emplace(*student, options.wanted,
                      HeadGradients::Plan{.counted = order.counted,
                                          .skipped = order.skipped(),
                                          .factor = unit * p.student.scale,
                                          .exact_sum = options.upstream.defined()});
    args.factor = 1 / unit;
    args.gradient = student->gradient_rows();
  }

  for (Index first = 0; first < order.counted; first += chunk_rows) {
    args.chunk = order.chunk(first, std::min(chunk_rows, order.counted - first));
    if (student && exponentials) {
      student->exp_epilogue_loss(args);
    } else {
      if (teacher) args.teacher = teacher->logits(args.chunk);
      if (student) args.student = student->logits(args.chunk);
      kernels::row_loss(p.device, args);
    }
    if (gradients) gradients->add(args.chunk);
  }
  if (gradients) swept.grads = gradients->totals();
}

}  // namespace

Swept sweep(Problem p, const SweepOptions& options) {
  const NoGrad no_grad;
  Swept swept{.report = empty({kernels::statistics, p.rows}, p.compute, p.device)};
  const Tensor upstream = options.upstream.defined() ? packed(options.upstream) : Tensor{};

  RowLoss args{};
  args.objective = p.objective;
  args.target = p.target;
  args.chunk = {nullptr, 0, p.rows};
  args.vocab = static_cast<int>(p.vocab);
  args.compute = p.compute;
  args.top_k = top_k_view(p);
  args.labels = static_cast<const Index*>(p.plan.labels.data_ptr());
  args.weights = span(p.plan.weights);
  args.report = span(swept.report);
  args.batch_rows = p.rows;
  args.upstream = span(upstream).at(0, p.reduction == Reduction::none ? 1 : 0);
  args.mean_scale = span(p.plan.scale);
  args.factor = 1;
  if (args.has_full_teacher() && !p.teacher.is_head())
    args.teacher.rows = rows_of(p.teacher.values);

  if (!p.student.is_head()) {
    Tensor& logits = p.student.values;
    args.student.rows = rows_of(logits);
    if (options.wanted[0]) {
      Tensor& grad = swept.grads[0] = options.in_place ? logits : empty_like(logits);
      narrow(grad, -1, p.vocab, grad.size(-1) - p.vocab).zero_();
      args.gradient = rows_of(grad);
      if (grad.dtype() == DType::bf16 && p.objective.hard_weight != 0 && !upstream.defined()) {
        args.label_gradient = span(swept.label_gradient = empty_like(p.plan.weights));
      }
    }
  }
  if (p.student.is_head() || p.teacher.is_head()) {
    sweep_chunks(p, options, args, swept);
  } else {
    kernels::row_loss(p.device, args);
  }
  return swept;
}

}  // namespace fusel::losses
