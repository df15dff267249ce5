#include <fusel/losses/detail/head.h>
#include <fusel/losses/kernels/bookkeeping.h>
#include <fusel/losses/kernels/exp_epilogue.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/views.h>
#include <fusel/tensor/backend/launch.h>
#include <fusel/tensor/factories.h>

namespace fusel::losses {
namespace {

using kernels::Chunk;

Tensor top(const Tensor& x, Index rows) { return narrow(x, 0, 0, rows); }

/// A [rows, cols] workspace whose rows are aligned, as the fast products need them to be.
Tensor workspace(Index rows, Index cols, DType dtype, Device device, Index unit = 64) {
  return narrow(empty({rows, kernels::round_up(cols, unit)}, dtype, device), 1, 0, cols);
}

/// Calls f(first, count) over the vocabulary. One that is not a multiple of 8 would send cuBLAS to
/// kernels several times as slow, so on a GPU its last few ids go apart.
template <class F>
void in_aligned_parts(const Tensor& weight, F f) {
  const Index vocab = weight.size(0);
  const Index odd = weight.device().is_cuda() && vocab > 1024 ? vocab % 8 : 0;
  f(0, vocab - odd);
  if (odd > 0) f(vocab - odd, odd);
}

void move_rows(Chunk chunk, Tensor from, Tensor to, bool into_chunk, const Tensor& factors = {}) {
  const kernels::MoveRows kernel{chunk, rows_of(from, !into_chunk), rows_of(to, into_chunk),
                                 static_cast<const float*>(span(factors).data)};
  launch(to.device(), {chunk.count, to.size(-1), compute_dtype(to.dtype())}, kernel);
}

/// Memory for x's gradient. A small one stays in f32 until its upstream is known, which saves it a
/// rounding that few elements would not average out.
Tensor gradient_for(const Tensor& x, bool wide) {
  const bool small = x.numel() <= 1 << 20;
  return empty(x.shape(), wide || small ? compute_dtype(x.dtype()) : x.dtype(), x.device());
}

}  // namespace

HeadChunks::HeadChunks(Side head, Index vocab, Index chunk_rows, Holds holds)
    : head_(std::move(head)) {
  const DType dtype = head_.weight.dtype(), wide = compute_dtype(dtype);
  const Device device = head_.weight.device();
  rows_of(head_.values);  // if it must be copied, then once
  weight_ = top(head_.weight, vocab);
  if (weight_.stride(0) != 1 && weight_.stride(1) != 1) weight_ = copy_of(weight_);
  hidden_ = workspace(chunk_rows, weight_.size(1), dtype, device);
  if (holds == Holds::exponentials) {
    gradient_ = workspace(chunk_rows, vocab, dtype, device, kernels::ExpEpilogue::tile_columns);
    row_factors_ = empty({chunk_rows}, wide, device);
  }
  if (holds == Holds::exponentials || holds == Holds::nothing) return;
  gradient_ = logits_ = workspace(chunk_rows, vocab, wide, device);
  if (holds == Holds::logits_and_wide_gradient) return;
  const Shape strides{logits_.stride(0) * size_of(wide) / size_of(dtype), 1};
  gradient_ = from_blob(logits_.data_ptr(), logits_.shape(), dtype, {device, strides});
}

kernels::Source HeadChunks::logits(Chunk chunk) {
  move_rows(chunk, head_.values, hidden_, true);
  in_aligned_parts(weight_, [&](Index first, Index count) {
    gemm_into(narrow(top(logits_, chunk.count), 1, first, count), top(hidden_, chunk.count),
              transpose(narrow(weight_, 0, first, count), 0, 1), head_.scale);
  });
  const Tensor& bias = head_.bias;
  return {rows_of(logits_, true), bias.defined() ? span(bias).at(0, bias.stride(0)) : span(bias),
          head_.scale, head_.softcap};
}

bool fits_exponentials(const Problem& p) {
  const kernels::Objective& o = p.objective;
  const Side& head = p.student;
  if (!runtime::hopper_kernels(p.device) || !head.is_head()) return false;
  const Tensor& w = head.weight;
  const bool copyable = w.dtype() == DType::bf16 && w.size(1) > 0 && w.stride(1) == 1 &&
                        w.stride(0) >= w.size(1) && w.stride(0) % 8 == 0 &&
                        reinterpret_cast<std::uintptr_t>(w.data_ptr()) % 16 == 0;
  const bool one_exponential =
      p.target == Target::none ||
      (p.target == Target::top_k && (o.hard_weight == 0 || o.inv_temperature == 1));
  return copyable && one_exponential && !head.bias.defined() && head.softcap == 0 &&
         head.scale > 0 && o.smoothing == 0 && !o.metrics;
}

void HeadChunks::exp_epilogue_loss(const kernels::RowLoss& args) {
  using kernels::ExpEpilogue;
  if constexpr (runtime::built_with_cuda) {
    move_rows(args.chunk, head_.values, hidden_, true);
    const Index rows = args.chunk.count;
    const Storage scratch(ExpEpilogue::scratch_bytes(rows, args.vocab, args.top_k.k),
                          weight_.device());
    kernels::exp_epilogue_loss(current_stream(weight_.device()), args,
                               {.rows = rows,
                                .vocab = args.vocab,
                                .width = weight_.size(1),
                                .hidden = rows_of(hidden_, true),
                                .weight = rows_of(weight_),
                                .out = gradient_rows(),
                                .row_factors = static_cast<float*>(span(row_factors_).data),
                                .scale = static_cast<float>(head_.scale),
                                .scratch = scratch.data});
  }
}

HeadGradients::HeadGradients(const HeadChunks& head, Wanted wanted, Plan plan)
    : head_(head), factor_(plan.factor) {
  const Side& side = head.head_;
  const Index chunk_rows = head.hidden_.size(0);
  const Device device = side.weight.device();
  const DType wide = compute_dtype(side.weight.dtype());
  if (wanted[0]) {
    hidden_ = gradient_for(side.values, false);
    move_rows(plan.skipped, {}, hidden_, false);
    chunk_hidden_ = workspace(chunk_rows, hidden_.size(-1), wide, device);
  }
  if (wanted[1]) {
    // Summed in bf16, 8 chunks are off by about 4e-3, and more would pass the promised 5e-3.
    const Index narrow_chunks = plan.exact_sum ? 1 : 8;
    weight_ = gradient_for(side.weight, plan.counted > narrow_chunks * chunk_rows);
    const Index written = plan.counted > 0 ? head.weight_.size(0) : 0;
    narrow(weight_, 0, written, weight_.size(0) - written).zero_();
  }
  if (wanted[2]) {
    bias_ = zeros(side.bias.shape(), wide, device);
    ones_ = ones({1, chunk_rows}, side.weight.dtype(), device);
  }
}

void HeadGradients::add(Chunk chunk) {
  const DType dtype = head_.weight_.dtype();
  const Tensor g = top(head_.gradient_, chunk.count), rounded = g.to(dtype);
  add_products(rounded, chunk.first == 0, false);
  if (g.dtype() != dtype) add_products(rounded.copy_(g.add_(rounded, -1)), false, true);
  if (hidden_.defined()) move_rows(chunk, chunk_hidden_, hidden_, false, head_.row_factors_);
}

void HeadGradients::add_products(const Tensor& whole, bool first_chunk, bool remainder) {
  const Index rows = whole.size(0);
  in_aligned_parts(head_.weight_, [&](Index first, Index count) {
    const auto part = [&](const Tensor& x) { return narrow(x, 0, first, count); };
    const Tensor g = narrow(whole, 1, first, count);
    if (hidden_.defined()) {
      gemm_into(top(chunk_hidden_, rows), g, part(head_.weight_), factor_,
                first > 0 || remainder ? 1 : 0);
    }
    if (bias_.defined()) {
      gemm_into(unsqueeze(part(bias_), 0), narrow(ones_, 1, 0, rows), g, factor_, 1);
    }
    // A sum in 16 bits would lose more by another rounding than the remainder holds.
    if (weight_.defined() && (!remainder || weight_.dtype() != g.dtype())) {
      gemm_into(part(weight_), transpose(g, 0, 1), top(head_.hidden_, rows), factor_,
                first_chunk ? 0 : 1);
    }
  });
}

}  // namespace fusel::losses
