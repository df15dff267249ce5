#include <fusel/autograd/checkpoint.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/copies.h>
#include <fusel/ops/detail/delta_rule.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/indexing.h>
#include <fusel/ops/kernels/delta_rule.h>
#include <fusel/ops/linear.h>
#include <fusel/ops/reduce.h>
#include <fusel/ops/unary.h>

namespace fusel {
namespace {

using kernels::BFloat16;
using kernels::ChunkedDeltaRule;
static_assert(conv_taps == kernels::ConvSlabs::taps);

/// The definition, over n tokens. The inputs are the state, and q, k, v, α and β as [batch, heads,
/// n, ...]. The result has the n outputs, and below them the last state.
Tensor recur(const Tensors& in) {
  Tensor state = in[0];
  Tensors found;
  for (Int t = 0; t < in[1].size(2); ++t) {
    const auto now = [&](int i) { return narrow(in[i], 2, t, 1); };
    const Tensor q = now(1), k = now(2), v = now(3), alpha = now(4), beta = now(5);
    state = alpha * state;
    state = state + flipped(k) * (beta * (v - matmul(k, state)));
    found.push_back(matmul(q, state));
  }
  found.push_back(state);
  return cat(found, 2);
}

/// q, k, v, α and β for recur(). A document's first α is 0, which forgets the one before.
Tensors by_head(const Tensor& qkv, const Tensor& log_decay, const Tensor& log_rate,
                const DeltaHeads& h, const Tensor& positions) {
  const Int batch = qkv.size(0), time = qkv.size(1), keys = h.key_heads * h.key_dim;
  const Tensor x = qkv.to(log_decay.dtype());
  const auto unit = [&](Int first) {
    const Tensor own = reshape(narrow(x, 2, first, keys), {batch, time, h.key_heads, 1, h.key_dim});
    const Tensor y = own / sqrt(sum(own * own, 4, true) + 1e-6);
    return flatten(expand(y, {-1, -1, -1, h.value_heads / h.key_heads, -1}), 2, 3);
  };
  Tensors all{
      unit(0) / std::sqrt(h.key_dim), unit(keys),
      reshape(narrow(x, 2, 2 * keys, h.values()), {batch, time, h.value_heads, h.value_dim}),
      unsqueeze(where(unsqueeze(positions, 2) > 0, exp(log_decay), 0), 3),
      unsqueeze(exp(log_rate), 3)};
  for (Tensor& part : all) part = transpose(part, 1, 2).contiguous();
  return all;
}

/// For any dtype, device and size. Backward runs each piece again, as every token has a state.
Tensor token_by_token(const Tensors& inputs, const DeltaHeads& h, const Timeline& timeline,
                      const Tensor& states) {
  const Tensor& q = inputs[0];
  Tensor state = zeros({q.size(0), h.value_heads, h.key_dim, h.value_dim}, q.dtype(), q.device());
  const bool decodes = states.defined() && timeline.documents.empty();
  if (decodes) {
    // A place may still hold anything from before its document began.
    state = where(view(timeline.positions, {-1, 1, 1, 1}) > 0,
                  index_select(states, 0, flatten(timeline.places)), state);
  }
  Tensors found;
  // A prefill has one row, and must stop at the end of each document to keep its state.
  for (Int first = 0; const Int length :
                      states.defined() && !decodes ? timeline.documents : std::vector{q.size(2)}) {
    for (const Int end = first + length; first < end;) {
      const Int count = std::min<Int>(32, end - first);
      Tensors piece{state};
      for (const Tensor& part : inputs) piece.push_back(narrow(part, 2, first, count));
      const Tensor both = checkpoint(recur, piece);
      found.push_back(narrow(both, 2, 0, count).clone());
      state = narrow(both, 2, count, h.key_dim);
      first += count;
    }
    if (!states.defined()) continue;
    const Tensor places = unsqueeze(unsqueeze(narrow(timeline.places, 1, first - 1, 1), 2), 3);
    states.copy_(scatter(states, 0, expand(places, state.shape()), state));
  }
  return transpose(cat(found, 2), 1, 2);
}

bool suits_chunks(const Tensor& qkv, const DeltaHeads& h) {
  return qkv.device().is_cuda() && !portable_kernels() && qkv.dtype() == DType::bf16 &&
         qkv.is_contiguous() && is_aligned(qkv) && h.key_dim == ChunkedDeltaRule::size &&
         h.value_dim == h.key_dim &&
         runtime::gpu(qkv.device()).shared_bytes >= ChunkedDeltaRule::shared_bytes;
}

/// `saved` has qkv, both gates, the documents' starts, and what forward leaves for backward.
ChunkedDeltaRule chunks_of(const Tensors& saved, const DeltaHeads& h, const Tensor& out) {
  const Tensor& starts = saved[3];
  return {.qkv = data_of<BFloat16>(saved[0]),
          .log_decay = data_of<float>(saved[1]),
          .log_rate = data_of<float>(saved[2]),
          .starts = data_of<Int>(starts),
          .documents = starts.defined() ? starts.numel() - 1 : out.size(0),
          .length = out.size(1),
          .key_heads = static_cast<int>(h.key_heads),
          .heads = static_cast<int>(h.value_heads),
          .out = data_of<BFloat16>(out),
          .deltas = data_of<BFloat16>(saved[4]),
          .inverses = data_of<BFloat16>(saved[5]),
          .chunk_states = data_of<BFloat16>(saved[6])};
}

Grads chunks_backward(const Backward& pass, const DeltaHeads& h) {
  Tensors saved;
  for (int i = 0; i < 7; ++i) saved.push_back(pass.saved(i));
  const Tensor g = aligned(pass.grad());
  Grads grads{empty(g.shape().with(2, 3 * h.value_heads), g.dtype(), g.device()),
              empty_like(saved[1]), empty_like(saved[2])};
  if constexpr (runtime::built_with_cuda) {
    chunks_of(saved, h, g)
        .backward(current_stream(g.device()), {data_of<BFloat16>(grads[0]),
                                               data_of<float>(grads[1]), data_of<float>(grads[2])});
  }
  if (h.key_heads < h.value_heads) {
    const Tensor shares = view(narrow(grads[0], 2, 0, 2 * h.value_heads),
                               {g.size(0), g.size(1), 2 * h.key_heads, -1, h.key_dim});
    grads[0] = cat({sum(shares, 3), narrow(grads[0], 2, 2 * h.value_heads, h.value_heads)}, 2);
  }
  grads[0] = flatten(grads[0], 2);
  return grads;
}

constexpr Int conv_depth = 64;

kernels::ConvSlabs conv_slabs(const Tensor& x, const Tensor& taps, const Tensor& positions,
                              Int depth) {
  return {span(x), span(taps), data_of<Int>(positions), positions.numel(), x.size(2), depth};
}

kernels::Grid grid_of(const kernels::ConvSlabs& slabs) {
  return {kernels::ceil_div(slabs.tokens, slabs.depth), slabs.channels,
          compute_dtype(slabs.in.dtype)};
}

Grads short_conv_backward(const Backward& pass) {
  const Tensor &x = pass.saved(0), &taps = pass.saved(1);
  const kernels::ConvSlabs slabs = conv_slabs(x, taps, pass.saved(2), conv_depth);
  const kernels::Grid grid = grid_of(slabs);
  const Tensor g = packed(pass.grad()), dx = empty_like(x),
               sums = empty({grid.rows, taps.numel()}, grid.compute, x.device());
  launch(x.device(), grid, kernels::ShortConvBackward{slabs, span(g), span(dx), span(sums)});
  return {dx, flipped(view(sum_of_rows(sums), taps.shape()))};
}

}  // namespace

Tensor short_conv(const Tensor& input, const Tensor& weight, const Timeline& timeline,
                  const Tensor& history) {
  const Tensor x = packed(input), taps = copy_of(flipped(weight)), y = empty_like(x);
  const bool decodes = history.defined() && timeline.documents.empty();
  const kernels::ConvSlabs slabs =
      conv_slabs(x, taps, timeline.positions, decodes ? 1 : conv_depth);
  launch(x.device(), grid_of(slabs),
         kernels::ShortConv{slabs, span(y), span(history), data_of<Int>(timeline.places), decodes});
  return record("short_conv", y,
                {.inputs = {input, weight}, .saved = {x, taps, timeline.positions}},
                short_conv_backward);
}

Tensor gated_delta_rule(const Tensor& qkv, const Tensor& log_decay, const Tensor& log_rate,
                        const DeltaHeads& h, const Timeline& timeline, const Tensor& states) {
  if (!suits_chunks(qkv, h)) {
    const Tensors inputs = by_head(qkv, log_decay, log_rate, h, timeline.positions);
    return token_by_token(inputs, h, timeline, states).to(qkv.dtype()).contiguous();
  }
  const Tensors inputs{qkv, log_decay, log_rate};
  const auto room = [&](const Shape& shape) {
    return std::ranges::any_of(inputs, needs_grad) ? empty(shape, qkv.dtype(), qkv.device())
                                                   : Tensor{};
  };
  const Int chunk = ChunkedDeltaRule::chunk, tokens = timeline.positions.numel();
  const Tensor y = empty(log_decay.shape().appending(h.value_dim), qkv.dtype(), qkv.device());
  const Tensors saved{qkv,
                      packed(log_decay),
                      packed(log_rate),
                      timeline.starts,
                      room(y.shape()),
                      room({tokens, h.value_heads, chunk}),
                      room({tokens / chunk + 1, h.value_heads, h.key_dim, h.value_dim})};
  ChunkedDeltaRule args = chunks_of(saved, h, y);
  args.states = data_of<float>(states);
  args.places = data_of<Int>(timeline.places);
  args.positions = data_of<Int>(timeline.positions);
  if constexpr (runtime::built_with_cuda) args.forward(current_stream(y.device()));
  return record("gated_delta_rule", y, {inputs, saved},
                [h](const Backward& pass) { return chunks_backward(pass, h); });
}

}  // namespace fusel
