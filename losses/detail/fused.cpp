// Method::fused, as autograd sees it. As a rule the forward sweep forms the gradients too, which
// keeps a head at three products, and backward only scales them. Where that cannot be exact,
// backward sweeps again, knowing the upstream gradient.

#include <fusel/autograd/record.h>
#include <fusel/losses/detail/sweep.h>
#include <fusel/losses/kernels/bookkeeping.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/views.h>
#include <fusel/tensor/backend/launch.h>
#include <fusel/tensor/factories.h>

namespace fusel::losses {
namespace {

bool must_wait_for_upstream(const Problem& p) {
  const DType dtype = p.student.values.dtype();
  // f16 would underflow before the loss scale arrives. bf16 logits would be rounded twice, which
  // takes many rows to average out.
  return p.reduction == Reduction::none || dtype == DType::f16 ||
         (dtype == DType::bf16 && !p.student.is_head() && p.rows < 128);
}

/// Logits are taken only whole, and only if the teacher is no view of them.
bool may_overwrite(Problem& p) {
  const Tensor& logits = p.student.values;
  if (!p.overwrite_logits || p.student.is_head() || !spans_storage(logits)) return false;
  return std::ranges::none_of(p.tensors(), [&](const Tensor* x) {
    return x != &logits && x->defined() && impl(*x).storage == impl(logits).storage;
  });
}

Loss summarize(const Problem& p, const Tensor& report) {
  const bool metrics = p.objective.metrics, by_row = p.reduction == Reduction::none;
  Loss loss{.count = p.plan.count, .weight_sum = p.plan.weight_sum};
  Tensor totals;
  if (metrics || !by_row) {
    totals = empty({kernels::statistics}, p.compute, p.device);
    if (metrics) loss.correct = empty({}, DType::i64, p.device);
    launch(p.device, {metrics ? kernels::statistics : kernels::soft + 1, p.rows, p.compute},
           kernels::Totals{span(report), span(p.plan.scale), span(totals), span(loss.correct)});
    if (metrics) loss.entropy = alias(totals, {}, {}, kernels::entropy);
  }
  const auto reduced = [&](kernels::Statistic which) {
    return by_row ? alias(report, p.batch, contiguous_strides(p.batch), which * p.rows)
                  : alias(totals, {}, {}, which);
  };
  loss.value = reduced(kernels::value);
  loss.hard = reduced(kernels::hard);
  loss.soft = reduced(kernels::soft);
  return loss;
}

/// Saved: the three gradients for an upstream of 1, the exact entries at the labels, the labels.
Grads rescale(const Backward& pass, const std::array<DType, 3>& dtypes) {
  Grads grads(3);
  const Tensor& label_gradient = pass.saved(3);
  for (std::size_t i = 0; i < 3; ++i) {
    const Tensor& unit = pass.saved(i);
    if (!unit.defined()) continue;
    const bool reuse = !pass.retained() && unit.dtype() == dtypes[i];
    grads[i] = reuse ? unit : empty(unit.shape(), dtypes[i], unit.device());
    const Index size = unit.numel();
    // Few, long runs, so that finding nothing to do is quick.
    const Index run =
        label_gradient.defined() ? unit.size(-1) : kernels::round_up(size / 4096 + 1, 1 << 15);
    launch(unit.device(), {kernels::ceil_div(size, run), run, compute_dtype(unit.dtype())},
           kernels::Rescale{span(unit), span(grads[i]), span(pass.grad()), size,
                            static_cast<const Index*>(span(pass.saved(4)).data),
                            span(label_gradient)});
  }
  return grads;
}

}  // namespace

Loss fused_loss(Problem p) {
  const std::vector<Tensor> inputs{p.student.values, p.student.weight, p.student.bias};
  const Wanted wanted{needs_grad(inputs[0]), needs_grad(inputs[1]), needs_grad(inputs[2])};
  if (wanted == Wanted{}) return summarize(p, sweep(p, {}).report);

  const bool in_place = may_overwrite(p), later = must_wait_for_upstream(p);
  if (in_place) p.student.values = take_storage(inputs[0]);
  const Swept swept = sweep(p, later ? SweepOptions{} : SweepOptions{wanted, {}, in_place});
  Loss loss = summarize(p, swept.report);

  if (later) {
    Recording recording{.inputs = inputs};
    for (Tensor* x : p.tensors()) recording.saved.push_back(std::exchange(*x, {}));
    loss.value = record(p.op, loss.value, recording, [p, wanted, in_place](const Backward& pass) {
      Problem again = p;
      for (std::size_t i = 0; Tensor * x : again.tensors()) *x = pass.saved(i++);
      const auto grads = sweep(again, {wanted, pass.grad(), in_place && !pass.retained()}).grads;
      return Grads(grads.begin(), grads.end());
    });
    return loss;
  }
  std::array<DType, 3> dtypes{};
  for (std::size_t i = 0; i < 3; ++i) dtypes[i] = wanted[i] ? inputs[i].dtype() : DType{};
  const Tensor labels = swept.label_gradient.defined() ? p.plan.labels : Tensor{};
  loss.value = record(
      p.op, loss.value,
      {inputs, {swept.grads[0], swept.grads[1], swept.grads[2], swept.label_gradient, labels}},
      [dtypes](const Backward& pass) { return rescale(pass, dtypes); });
  return loss;
}

}  // namespace fusel::losses
