// The general back end of attention, from batched GEMMs and a masked softmax.

#include <fusel/ops/detail/attention.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/kernels/attention.h>

namespace fusel {
namespace {

constexpr Int tile_positions = 256;

/// A tile of positions, in tensors with a batch entry for each key head. The queries that share
/// that head lie together, position by position, so one GEMM serves them all.
struct QueryTile {
  Int first, group;
  double scale;
  Int kv_heads, window;
  Tensor document_starts;  // It is [batch, time], or undefined if each row is one document.

  Tensor queries(const Tensor& x) const {
    return slice(x, 1, first * group, (first + tile_positions) * group);
  }
  Tensor keys(const Tensor& x) const { return slice(x, 1, 0, first + tile_positions); }

  /// Each of the tile's rows of `a` times each visible row of `b`, in at least f32.
  Tensor scores(const Tensor& a, const Tensor& b, double factor) const {
    Tensor s = empty({a.size(0), queries(a).size(1), keys(b).size(1)}, compute_dtype(a.dtype()),
                     a.device());
    gemm_into(s, queries(a), flipped(keys(b)), factor);
    return s;
  }

  Tensor probabilities(const Tensor& q, const Tensor& k) const {
    const Tensor s = scores(q, k, scale);
    Tensor p = empty(s.shape(), q.dtype(), q.device());
    launch(p.device(), lane_grid(p, 2),
           kernels::CausalSoftmax{.in = span(s),
                                  .out = span(p),
                                  .document_starts = span(document_starts),
                                  .queries = p.size(1),
                                  .first = first,
                                  .group = group,
                                  .kv_heads = kv_heads,
                                  .time = k.size(1),
                                  .window = window});
    return p;
  }
};

Grads attend_backward(const Backward& pass, QueryTile tile) {
  const Tensor g = packed(pass.grad()), &q = pass.saved(0), &k = pass.saved(1), &v = pass.saved(2);
  const auto sums = [&](std::size_t i) {
    return pass.needs_grad(i) ? zeros(k.shape(), compute_dtype(k.dtype()), k.device()) : Tensor{};
  };
  const Tensor dq = pass.needs_grad(0) ? empty_like(q) : Tensor{}, dk = sums(1), dv = sums(2);
  for (; tile.first < k.size(1); tile.first += tile_positions) {
    const Tensor p = tile.probabilities(q, k);
    if (dv.defined()) gemm_into(tile.keys(dv), flipped(p), tile.queries(g), 1, 1);
    const Tensor dp = tile.scores(g, v, 1), &ds = p;  // in place
    launch(
        p.device(), lane_grid(p, 2),
        kernels::SoftmaxBackward{kernels::Form::softmax, lanes(dp, 2), lanes(p, 2), lanes(ds, 2)});
    if (dq.defined()) gemm_into(tile.queries(dq), ds, tile.keys(k), tile.scale);
    if (dk.defined()) gemm_into(tile.keys(dk), flipped(ds), tile.queries(q), tile.scale, 1);
  }
  return {dq, dk, dv};
}

Tensor attend(const Tensor& q, const Tensor& k, const Tensor& v, const QueryTile& start) {
  const Tensor y = empty_like(q);
  {
    const NoGrad no_grad;
    for (QueryTile tile = start; tile.first < k.size(1); tile.first += tile_positions) {
      gemm_into(tile.queries(y), tile.probabilities(q, k), tile.keys(v));
    }
  }
  return record("causal_attention", y, {.inputs = {q, k, v}, .saved = {q, k, v}},
                [start](const Backward& pass) { return attend_backward(pass, start); });
}

Tensor document_starts(const std::vector<Int>& lengths, Int time, Device device) {
  std::vector<Int> starts;
  for (const Int length : lengths) starts.insert(starts.end(), length, std::ssize(starts) % time);
  return starts.empty() ? Tensor{} : from_vector(starts).to(device);
}

}  // namespace

Tensor tiled_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                       const AttentionProblem& p) {
  const auto by_kv_head = [&](const Tensor& x) {
    const Int group = x.size(2) / p.kv_heads;
    return reshape(
        transpose(reshape(x, {p.batch, p.time, p.kv_heads, group * p.head_dim}), 1, 2).contiguous(),
        {p.batch * p.kv_heads, p.time * group, p.head_dim});
  };
  const Int group = p.heads / p.kv_heads;
  const Tensor y = attend(
      by_kv_head(q), by_kv_head(k), by_kv_head(v),
      {0, group, p.scale, p.kv_heads, p.window, document_starts(p.documents, p.time, p.device)});
  return reshape(transpose(reshape(y, {p.batch, p.kv_heads, p.time, group * p.head_dim}), 1, 2),
                 q.shape());
}

}  // namespace fusel
