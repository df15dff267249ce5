#include <fusel/autograd/record.h>
#include <fusel/ops/attention.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/kernels/attention.h>
#include <fusel/ops/views.h>
#include <fusel/tensor/backend/launch.h>
#include <fusel/tensor/factories.h>

namespace fusel {
namespace {

constexpr std::int64_t tile_positions = 256;

Tensor flipped(const Tensor& x) { return transpose(x, 1, 2); }

/// A tile of positions, in tensors with a batch entry for each key head. The queries that share
/// that head lie together, position by position, so one GEMM serves them all.
struct QueryTile {
  std::int64_t first, group;
  double scale;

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
           kernels::CausalSoftmax{span(s), span(p), p.size(1), first, group});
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

Tensor attend(const Tensor& q, const Tensor& k, const Tensor& v, QueryTile start) {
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

void require_heads(const char* op, const Tensor& x, const char* name) {
  require_floating(op, x, name);
  if (x.dim() != 4) fail("{}: {} must be [batch, time, heads, width], not {}", op, name, x.shape());
}

Tensor rotate(const Tensor& input, const Tensor& cos, const Tensor& sin, int direction) {
  const Tensor x = packed(input), y = empty_like(x);
  launch(x.device(), {extent(x, 0, 3), cos.size(1), compute_dtype(x.dtype())},
         kernels::Rotate{span(x), span(y), span(cos), span(sin), x.size(2), x.size(1), cos.size(1),
                         direction});
  return record("rotary", y, {.inputs = {input}, .saved = {cos, sin}}, [](const Backward& pass) {
    return Grads{rotate(pass.grad(), pass.saved(0), pass.saved(1), -1)};
  });
}

}  // namespace

Tensor causal_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                        std::optional<double> scale) {
  const char* op = "causal_attention";
  require_heads(op, q, "q");
  require_heads(op, k, "k");
  require_alike(op, q, "q", k, "k");
  require_alike(op, q, "q", v, "v");
  const std::int64_t batch = q.size(0), time = q.size(1), heads = k.size(2), width = q.size(3);
  require_shape(op, k, "k", q.shape().with(2, heads));
  require_shape(op, v, "v", k.shape());
  if (heads == 0 || q.size(2) % heads != 0)
    fail("{}: {} key heads cannot serve {} query heads", op, heads, q.size(2));

  const auto by_key_head = [&](const Tensor& x) {
    const std::int64_t group = x.size(2) / heads;
    return reshape(flipped(reshape(x, {batch, time, heads, group * width})).contiguous(),
                   {batch * heads, time * group, width});
  };
  const std::int64_t group = q.size(2) / heads;
  const Tensor y = attend(by_key_head(q), by_key_head(k), by_key_head(v),
                          {0, group, scale.value_or(1 / std::sqrt(width))});
  return reshape(flipped(reshape(y, {batch, heads, time, group * width})), q.shape());
}

Tensor rotary(const Tensor& x, const Tensor& cos, const Tensor& sin) {
  require_heads("rotary", x, "input");
  if (x.size(3) % 2 != 0) fail("rotary: the width must be even, but is {}", x.size(3));
  for (const auto& [table, name] : {std::pair{cos, "cos"}, {sin, "sin"}}) {
    require_floating("rotary", table, name);
    require_same_device("rotary", x, "input", table, name);
    require_shape("rotary", table, name, {x.size(1), x.size(3) / 2});
  }
  return rotate(x, packed(cos), packed(sin), 1);
}

}  // namespace fusel
