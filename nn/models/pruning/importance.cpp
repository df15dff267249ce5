// The scores follow "Compact Language Models via Pruning and Knowledge Distillation" (Minitron).

#include <fusel/losses/distances.h>
#include <fusel/nn/models/pruning/stages.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/reduce.h>
#include <fusel/ops/unary.h>
#include <fusel/ops/views.h>

#include <cmath>

namespace fusel::nn {
namespace {

void accumulate(Tensor& total, const Tensor& x) { total = total.defined() ? total + x : x; }

Tensor column_squares(const Tensor& x) { return sum(x * x, 0); }

void add_norms(const Trace& trace, Importance& found) {
  for (const auto& [norm, input] : trace.norms) {
    if (norm->axis == Axis::other) continue;
    const Tensor x = token_rows(input);
    accumulate(found.energy[norm->weight_name], column_squares(x * inverse_norms(x)));
    if (norm->axis == Axis::channels)
      accumulate(found.channels, sum(abs(token_rows((*norm)(input))), 0));
  }
}

}  // namespace

Tensor token_rows(const Tensor& x) { return flatten(x, 0, -2).to(compute_dtype(x.dtype())); }

Tensor inverse_norms(const Tensor& rows) {
  const Tensor norms = norm(rows, 2, 1, true);
  return where(norms > 0, 1 / norms, 0);
}

Importance measure(const Decoder::Network& original, const std::vector<TokenBatch>& batches) {
  const std::size_t depth = original.layers.size();
  Importance found{std::vector<double>(depth), std::vector<std::array<Tensor, 2>>(depth), {}, {}};
  for (const TokenBatch& batch : batches) {
    Tensor x = original.embed(batch);
    for (std::size_t i = 0; i < depth; ++i) {
      const Tensor input = x;
      for (const Half half : halves) {
        Trace trace;
        x = original.layers[i]->half(half, x, batch, &trace);
        const Tensor units = token_rows(trace.units) * inverse_norms(token_rows(trace.result));
        accumulate(found.units[i][static_cast<int>(half)],
                   column_squares(units) * column_squares(token_rows(trace.output->weights()[0])));
        add_norms(trace, found);
      }
      found.layers[i] +=
          sum(1 - cosine_similarity(token_rows(input), token_rows(x), 1)).item<double>();
      if (!std::isfinite(found.layers[i])) fail("prune: the output of layer {} is not finite", i);
    }
    Trace trace;
    (*original.final_norm)(x, &trace);
    add_norms(trace, found);
  }
  return found;
}

}  // namespace fusel::nn
