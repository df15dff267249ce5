#include <fusel/autograd/checkpoint.h>
#include <fusel/losses/detail/reference.h>
#include <fusel/losses/logits.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/copies.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/indexing.h>
#include <fusel/ops/linear.h>
#include <fusel/ops/reduce.h>
#include <fusel/ops/unary.h>

namespace fusel {
namespace losses {

Tensor scale_and_cap(const Tensor& projected, double scale, double softcap) {
  Tensor z = scale == 1 ? projected : projected * scale;
  if (softcap == 0) return z;
  // The cap would make -softcap of -inf, and so give mass to a column that cannot occur.
  return where(z == -kernels::infinity<double>(), z, softcap * tanh(z / softcap));
}

Tensor head_logits(const Side& head, const Tensor& hidden, Index vocab, DType dtype) {
  const auto cut = [&](const Tensor& x) {
    return x.defined() && x.size(0) != vocab ? narrow(x, 0, 0, vocab) : x;
  };
  return scale_and_cap(linear(hidden, cut(head.weight), cut(head.bias), dtype), head.scale,
                       head.softcap);
}

}  // namespace losses

Tensor logits(const Head& head) {
  const losses::Problem p = losses::make_problem("logits", head, nullptr, {});
  return losses::head_logits(p.student, head.hidden, p.vocab, p.compute);
}

namespace {

/// The chunks' gradients of a 16-bit weight must add up in f32. The tape sums in a tensor's own
/// dtype, so they are sent to this stand-in, which is f32 and takes no memory.
Tensor gradient_sink(const Tensor& weight) {
  if (size_of(weight.dtype()) > 2) return weight;
  return record("map_logits", expand(zeros({}, DType::f32, weight.device()), weight.shape()),
                {.inputs = {weight}}, [](const Backward& pass) { return Grads{pass.grad()}; });
}

Tensor project(const Tensor& hidden, const Tensor& weight, const Tensor& sink) {
  const Tensor logits = linear(hidden.detach(), weight.detach(), {}, sink.dtype());
  return record("map_logits", logits, {.inputs = {hidden, sink}, .saved = {hidden, weight}},
                [](const Backward& pass) {
                  const Tensor &hidden = pass.saved(0), &weight = pass.saved(1);
                  const Tensor g = pass.grad().to(weight.dtype());
                  const auto add_to = [&](const Tensor& sum) {
                    gemm_into(sum, flipped(g), hidden, 1, 1);
                    return true;
                  };
                  Grads grads{pass.needs_grad(0) ? matmul(g, weight) : Tensor{}, {}};
                  if (pass.needs_grad(1) && !pass.add_in_place(1, add_to))
                    add_to(grads[1] = zeros(weight.shape(), pass.grad().dtype(), weight.device()));
                  return grads;
                });
}

}  // namespace

Tensor map_logits(const Head& head, std::function<Tensor(const Tensor&, Int)> f, Int chunk_rows) {
  const char* op = "map_logits";
  const losses::Problem p = losses::make_problem(op, head, nullptr, {.chunk_rows = chunk_rows});
  if (!f) fail("{}: the function is empty", op);
  const Tensor rows = as_rows(head.hidden), sink = gradient_sink(head.weight);
  const Tensor bias = head.bias.defined() ? head.bias.to(p.compute) : Tensor{};
  const auto shared = std::make_shared<decltype(f)>(std::move(f));  // It may hold much by value.

  Tensors values;
  for (Int first = 0; first < p.rows || values.empty(); first += chunk_rows) {
    const auto chunk = [=, weight = head.weight, scale = head.scale,
                        softcap = head.softcap](const Tensors& in) {
      Tensor z = project(in[0], weight, sink);
      if (bias.defined()) z = z + bias;
      z = losses::scale_and_cap(z, scale, softcap);
      Tensor result = (*shared)(z, first);
      require_floating(op, result, "the function's result");
      require_shape(op, result, "the function's result", {z.size(0)});
      return result;
    };
    values.push_back(
        checkpoint(chunk, {narrow(rows, 0, first, std::min(chunk_rows, p.rows - first))}));
  }
  return view(cat(values), p.batch);
}

Tensor map_logits(const Head& student, const Head& teacher,
                  std::function<Tensor(const Tensor&, const Tensor&)> f, const LossOptions& o) {
  const char* op = "map_logits";
  const auto objective = [](const LossOptions& x) {
    return std::tuple(x.divergence, x.beta, x.soft_weight, x.hard_weight, x.method, x.metrics);
  };
  if (objective(o) != objective({}))
    fail("{}: divergence, beta, soft_weight, hard_weight, method and metrics are distill()'s", op);
  if (!f) fail("{}: the function is empty", op);
  const Teacher other = teacher;
  losses::Problem p = losses::make_problem(op, student, &other, o);
  losses::mask_rows(p, o);
  std::vector<Int> counted;
  for (Int row = 0; const double weight : p.mask.weights.to_vector<double>()) {
    if (weight != 0) counted.push_back(row);
    ++row;
  }
  const Tensor rows = from_vector(counted).to(p.device);
  Head own = student;
  own.hidden = index_select(as_rows(student.hidden), 0, rows);
  const auto of_chunk = [f = std::move(f), side = p.teacher, rows, vocab = p.vocab,
                         temperature = o.temperature](const Tensor& z, Int first) {
    const Tensor hidden = index_select(as_rows(side.values), 0, narrow(rows, 0, first, z.size(0)));
    const auto tempered = [&](const Tensor& x) { return temperature == 1 ? x : x / temperature; };
    return f(tempered(z.size(1) > vocab ? narrow(z, 1, 0, vocab) : z),
             tempered(losses::head_logits(side, hidden, vocab, z.dtype())));
  };
  const Tensor values =
      map_logits(own, of_chunk, o.chunk_rows.value_or(p.device.is_cuda() ? 1024 : 256)) *
      index_select(p.mask.weights, 0, rows);
  if (o.reduction != Reduction::none) return sum(values) * p.mask.scale;
  return view(scatter(zeros({p.rows}, values.dtype(), p.device), 0, rows, values), p.batch);
}

}  // namespace fusel
