#include <fusel/losses/detail/head.h>
#include <fusel/losses/kernels/bookkeeping.h>
#include <fusel/losses/kernels/head_gemm.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/copies.h>
#include <fusel/ops/detail/raw.h>

namespace fusel::losses {
namespace {

using kernels::Chunk;

Tensor first_rows(const Tensor& x, Index rows) { return narrow(x, 0, 0, rows); }

void move_rows(Chunk chunk, Tensor from, Tensor to, bool into_chunk, const Tensor& factors = {}) {
  const kernels::MoveRows kernel{.chunk = chunk,
                                 .from = rows_of(from, !into_chunk),
                                 .to = rows_of(to, into_chunk),
                                 .factors = span(factors)};
  launch(to.device(), {chunk.count, to.size(-1), compute_dtype(to.dtype())}, kernel);
}

/// Memory for x's gradient. A small one stays in f32 until its upstream is known, which saves it a
/// rounding that few elements would not average out.
Tensor gradient_for(const Problem& p, const Tensor& x, bool wide) {
  const bool small = x.numel() <= 1 << 20;
  return p.new_result(x.shape(), wide || small ? p.compute : x.dtype());
}

/// The size of a typical row's largest gradient. A bf16 gradient of logits is stored in this unit.
/// The labels' entries, which are alike in every row, are then near -1 and round without a common
/// bias.
double gradient_unit(const Problem& p, const RowOrder& order) {
  if (p.student.values.dtype() != DType::bf16) return 1;
  const kernels::Objective& o = p.objective;
  const double hard = o.hard_weight * (1 - o.smoothing);
  const double term = hard != 0 ? hard : o.soft_weight * o.inv_temperature;
  const double unit = term * order.max_weight * order.scale;
  return std::abs(unit) > 1e-20 && std::abs(unit) < 1e20 ? unit : 1;
}

}  // namespace

HeadChunk::HeadChunk(Side given, const Pass& pass)
    : side(std::move(given)), weight(first_rows(side.weight, pass.problem.vocab)) {
  rows_of(side.values);  // If the hidden states must be copied, this does it once for all chunks.
  if (weight.stride(0) != 1 && weight.stride(1) != 1) weight = copy_of(weight);
  hidden = workspace(pass.plan.chunk_rows, weight.size(1), weight.dtype(), weight.device());
}

Tensor HeadChunk::gather(Chunk chunk) {
  move_rows(chunk, side.values, hidden, true);
  return first_rows(hidden, chunk.count);
}

Tensor room_for_gradient(Pass& pass) {
  const Problem& p = pass.problem;
  const Shape shape{pass.plan.chunk_rows,
                    kernels::round_up(p.vocab, kernels::HeadGemm::tile_columns)};
  const DType dtype = p.student.weight.dtype();
  if (pass.plan.keeps_chunk) pass.kept.gradient = p.new_result(shape, dtype);
  return narrow(pass.plan.keeps_chunk ? pass.kept.gradient : empty(shape, dtype, p.device), 1, 0,
                p.vocab);
}

HeadGradients::HeadGradients(Pass& pass, const HeadChunk& head, Tensor grad_logits)
    : head_(head),
      grads_(pass.grads),
      kept_(pass.plan.keeps_chunk ? &pass.kept : nullptr),
      grad_logits_(std::move(grad_logits)) {
  const Problem& p = pass.problem;
  const double unit = gradient_unit(p, pass.order);
  factor_ = unit * p.student.scale;
  pass.args.factor = 1 / unit;
  pass.args.gradient = rows_of(grad_logits_, true);
  if (kept_ != nullptr) return;

  if (p.wanted.values) {
    // Each row's upstream is not 1 as a rule, and would round a 16-bit gradient again.
    const bool scaled_later = p.reduction == Reduction::none && !pass.is_backward();
    grads_.values = gradient_for(p, p.student.values, scaled_later);
    move_rows(pass.order.skipped(), {}, grads_.values, false);
    grad_hidden_ = workspace(pass.plan.chunk_rows, head.weight.size(1), p.compute, p.device);
  }
  if (p.wanted.weight) {
    grads_.weight = gradient_for(p, p.student.weight, pass.plan.wide_weight_gradient);
    const Index written = pass.order.counted > 0 ? p.vocab : 0;
    narrow(grads_.weight, 0, written, grads_.weight.size(0) - written).zero_();
  }
  if (p.wanted.bias) {
    grads_.bias = p.new_result(p.student.bias.shape(), p.compute).zero_();
    bias_factors_ = ones({1, pass.plan.chunk_rows}, head.weight.dtype(), p.device);
  }
}

void HeadGradients::add(Chunk chunk, const Tensor& row_factors) {
  if (kept_ != nullptr) {
    kept_->row_factors = row_factors;
    return;
  }
  if (row_factors.defined() && grads_.weight.defined())
    move_rows({nullptr, 0, chunk.count}, head_.hidden, head_.hidden, true, row_factors);
  if (row_factors.defined() && grads_.bias.defined()) {
    // The rows' factors are often alike, and so their roundings would not average out.
    const Tensor high = row_factors.to(bias_factors_.dtype());
    bias_factors_ = stack({high, (row_factors - high).to(high.dtype())});
  }
  const Tensor grad = first_rows(grad_logits_, chunk.count), high = grad.to(head_.weight.dtype());
  add_gemms(high, chunk.first == 0, false);
  if (grad.dtype() != high.dtype()) add_gemms(high.copy_(grad.add_(high, -1)), false, true);
  if (grad_hidden_.defined()) move_rows(chunk, grad_hidden_, grads_.values, false, row_factors);
}

void HeadGradients::add_gemms(const Tensor& grad, bool first_chunk, bool low_half) {
  const Index rows = grad.size(0);
  in_aligned_parts(head_.weight, [&](Index first, Index count) {
    const auto part = [&](const Tensor& x) { return narrow(x, 0, first, count); };
    const Tensor g = narrow(grad, 1, first, count);
    if (grad_hidden_.defined()) {
      gemm_into(first_rows(grad_hidden_, rows), g, part(head_.weight), factor_,
                first > 0 || low_half ? 1 : 0);
    }
    for (Index half = 0; grads_.bias.defined() && half < bias_factors_.size(0); ++half) {
      const Tensor factors = narrow(narrow(bias_factors_, 0, half, 1), 1, 0, rows);
      gemm_into(unsqueeze(part(grads_.bias), 0), factors, g, factor_, 1);
    }
    // A sum in 16 bits would lose more by another rounding than the low half holds.
    if (grads_.weight.defined() && (!low_half || grads_.weight.dtype() != g.dtype())) {
      gemm_into(part(grads_.weight), flipped(g), first_rows(head_.hidden, rows), factor_,
                first_chunk ? 0 : 1);
    }
  });
}

PerInput<Tensor> finish_kept_chunk(const Problem& problem, const KeptChunk& kept,
                                   const Tensor& upstream) {
  const NoGrad no_grad;
  Pass pass(problem, upstream);
  HeadChunk head(problem.student, pass);
  HeadGradients gradients(pass, head, narrow(kept.gradient, 1, 0, problem.vocab));
  const Chunk chunk = pass.order.chunk(0, pass.order.counted);
  const Tensor factors = empty({chunk.count}, problem.compute, problem.device);
  // An empty slot's upstream counts for nothing, even if it is not finite.
  const Tensor used = problem.target == Target::ids
                          ? where(reshape(problem.ids, upstream.shape()) == -1, 0, upstream)
                          : upstream;
  move_rows(chunk, reshape(used, {problem.rows, 1}), unsqueeze(factors, 1), true, kept.row_factors);
  head.gather(chunk);
  gradients.add(chunk, factors);
  return pass.grads;
}

}  // namespace fusel::losses
