#include <fusel/losses/detail/pass.h>
#include <fusel/losses/kernels/bookkeeping.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/tensor/detail/environment.h>

namespace fusel::losses {
namespace {

thread_local Path latest_path = Path::logits;

/// On the CPU a bad id throws, so it must be found before any logit is overwritten.
void check_ids_on_cpu(const kernels::RowLoss& args) {
  for (Index row = 0; row < args.batch_rows; ++row) {
    if (args.weights.get<double>(row) == 0) continue;
    for (int i = 0; i < args.top_k.k; ++i) args.top_k.slot({row, 0}, i);
  }
  kernels::throw_if_faulted(Device::cpu());
}

}  // namespace

Path last_path() { return latest_path; }

RowOrder::RowOrder(const Problem& p) : list(empty({p.rows}, DType::i64, p.device)) {
  using kernels::PackRows;
  const Tensor summary = empty({PackRows::size}, DType::f64, p.device);
  launch(p.device, {1, p.rows, p.compute},
         PackRows{.row_weights = span(p.mask.weights),
                  .mean_scale = span(p.mask.scale),
                  .order = data_of<Index>(list),
                  .summary = data_of<double>(summary),
                  .expected = p.counted_rows.value_or(-1),
                  .fault = kernels::error_flag(p.device, p.op,
                                               "{:.0f} rows count, but counted_rows is {}")});
  if (p.counted_rows) {
    counted = *p.counted_rows;
    max_weight = counted > 0 ? 1 : 0;
    if (p.reduction == Reduction::mean) scale = 1 / p.divisor.value_or(counted);
    return;
  }
  const std::vector<double> found = summary.to_vector<double>();
  counted = static_cast<Index>(found[PackRows::counted]);
  max_weight = found[PackRows::max_weight];
  scale = found[PackRows::scale];
}

kernels::Chunk RowOrder::chunk(Index first, Index count) const {
  const bool identity = counted == list.numel();
  return {identity ? nullptr : data_of<Index>(list), first, count};
}

Pass::Pass(Problem given, const Tensor& upstream)
    : problem(std::move(given)), upstream_(upstream.defined() ? packed(upstream) : upstream) {
  Problem& p = problem;
  if (p.student.is_head() || p.teacher.is_head()) order = RowOrder(p);
  plan = choose_plan(p, capabilities_of(p.device), order.counted);
  if (plan.recompute && !upstream.defined()) p.wanted = {};
  plan.keeps_chunk &= !upstream.defined();
  report = empty({kernels::statistics, p.rows}, p.compute, p.device);

  args.objective = p.objective;
  args.target = p.target;
  args.vocab = static_cast<int>(p.vocab);
  args.compute = p.compute;
  args.top_k = top_k_view(p);
  args.labels = data_of<Index>(p.mask.labels);
  args.weights = span(p.mask.weights);
  args.report = span(report);
  args.batch_rows = p.rows;
  args.upstream = span(upstream_).at(0, p.reduction == Reduction::none ? 1 : 0);
  args.mean_scale = span(p.mask.scale);
  args.factor = 1;
  if (args.has_full_teacher() && !p.teacher.is_head())
    args.teacher.rows = rows_of(p.teacher.values);
  if (!p.student.is_head()) point_at_logits();
}

void Pass::point_at_logits() {
  Tensor& logits = problem.student.values;
  args.student.rows = rows_of(logits);
  if (!problem.wanted.values) return;
  grads.values =
      plan.in_place ? logits.detach() : problem.new_result(logits.shape(), logits.dtype());
  args.gradient = rows_of(grads.values);
  if (logits.dtype() == DType::bf16 && args.objective.hard_weight != 0 && !upstream_.defined()) {
    label_grad = problem.new_result({problem.rows}, problem.compute);
    args.label_gradient = span(label_grad);
  }
}

void Pass::run() {
  static const bool prints = environment_switch("FUSEL_PRINT_PLAN");
  if (prints) fmt::print(stderr, "fusel: {}: {}\n", problem.op, to_string(plan));
  const NoGrad no_grad;
  if (plan.in_place && problem.device.is_cpu()) check_ids_on_cpu(args);
  switch (latest_path = plan.path) {
    // The kernel itself passes over skipped rows, so the host never waits.
    case Path::logits: row_loss({.order = nullptr, .first = 0, .count = problem.rows}); break;
    case Path::chunked: run_chunked(*this); break;
    case Path::exp_epilogue:
    case Path::quantized:
    case Path::wide:
      if (run_epilogue(*this)) break;
      problem.close_heads = true;
      plan = choose_plan(problem, capabilities_of(problem.device), order.counted);
      grads = {};
      return run();
  }
  // The kernels leave out the columns past vocab_size.
  const Index padding = problem.student.columns() - problem.vocab;
  if (!problem.student.is_head() && grads.values.defined() && padding > 0)
    narrow(grads.values, -1, problem.vocab, padding).zero_();
}

void Pass::row_loss(kernels::Chunk chunk) {
  args.chunk = chunk;
  kernels::row_loss(problem.device, args);  // If this throws, the logits are still whole.
  wrote_logits |= plan.in_place && grads.values.defined();
}

void Pass::each_chunk(const std::function<void(kernels::Chunk)>& f) {
  for (Index first = 0; first < order.counted; first += plan.chunk_rows)
    f(order.chunk(first, std::min(plan.chunk_rows, order.counted - first)));
  // These come last, so that running out of memory above leaves logits that are to be overwritten
  // whole. They have no place in a head's workspace, so the kernel must not look for them there.
  if (problem.student.is_head()) args.student = {}, args.gradient = {};
  if (problem.teacher.is_head()) args.teacher = {};
  row_loss(order.skipped());
}

}  // namespace fusel::losses
