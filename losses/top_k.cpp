#include <fusel/losses/detail/reference.h>
#include <fusel/losses/kernels/groups.h>
#include <fusel/losses/top_k.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/copies.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/indexing.h>
#include <fusel/ops/reduce.h>
#include <fusel/ops/softmax.h>
#include <fusel/ops/unary.h>
#include <fusel/tensor/random.h>

namespace fusel {
namespace {

constexpr double inf = kernels::infinity<double>();

/// The k largest of each row of logits, and the logsumexp of the others as [rows, 1]. That is
/// relative to the largest logit, so that large logits cost no precision.
struct Selection {
  Tensor best, columns, rest;
};

Selection select_directly(const Tensor& z, Int k) {
  const auto [best, columns] = topk(z, k);
  return {best, columns,
          logsumexp(scatter(z, 1, columns, -inf).add_(narrow(best, 1, 0, 1), -1), 1, true)};
}

/// The k largest logits lie within the k groups whose maxima are largest. So one pass over the
/// logits sums up each group, and only those k groups are read again.
Selection select_by_groups(const Tensor& z, Int k) {
  constexpr Int size = kernels::GroupStats::size;
  const Int rows = z.size(0), vocab = z.size(1), groups = kernels::ceil_div(vocab, size);
  const Tensor maxima = empty({rows, groups}, z.dtype(), z.device()), log_sums = empty_like(maxima);
  launch(z.device(), {rows, groups, z.dtype()},
         kernels::GroupStats{span(z), span(maxima), span(log_sums), vocab, groups});

  // With the groups in rising order, a tie goes to the lower id, and any padding comes last.
  const Tensor chosen = topk(topk(maxima, k).indices, k, -1, false).values;
  const Tensor ids = flatten(unsqueeze(chosen * size, 2) + arange(size, DType::i64, z.device()), 1);
  const Tensor candidates = vocab % size == 0
                                ? gather(z, 1, ids)
                                : where(ids < vocab, gather(z, 1, minimum(ids, vocab - 1)), -inf);
  const Selection found = select_directly(candidates, k);
  const Tensor masses = maxima - narrow(found.best, 1, 0, 1) + log_sums;
  return {found.best, gather(ids, 1, found.columns),
          logaddexp(found.rest, logsumexp(scatter(masses, 1, chosen, -inf), 1, true))};
}

/// Systematic sampling: each id is drawn as often as by chance on average, with far less variance.
Tensor draw_from_rest(const Tensor& z, const Selection& top, const Tensor& offsets, Int count) {
  const Tensor rest = scatter(z, 1, top.columns, -inf).add_(narrow(top.best, 1, -1, 1), -1);
  const Tensor sums = cumsum(exp(rest), 1), total = narrow(sums, 1, -1, 1);
  // A share that rounds to 1 would take the last id, whatever its probability.
  const Tensor shares =
      minimum((offsets + arange(count, z.dtype(), z.device())) / count, 1 - 0x1p-23);
  return where(total > 0, search_sorted(sums, shares * total), -1);
}

TopK select_all(const Student& teacher, Int k, const TopKOptions& options) {
  const NoGrad no_grad;
  const losses::Problem p = losses::make_problem("top_k", teacher, nullptr,
                                                 {.temperature = options.temperature,
                                                  .vocab_size = options.vocab_size,
                                                  .chunk_rows = options.chunk_rows});
  const Int most = std::min(p.vocab, max_top_k);
  if (k < 1 || k > most) fail("top_k: k is {}, but must be in [1, {}]", k, most);
  const Int m = options.samples;
  if (m < 0 || k + m > max_top_k)
    fail("top_k: samples is {}, but must be in [0, {}] beside k = {}", m, max_top_k - k, k);
  Tensor offsets, samples;
  if (m > 0) {
    offsets = options.offsets.defined() ? options.offsets : rand(p.batch, p.compute, p.device);
    require_floating("top_k", offsets, "offsets");
    require_shape("top_k", offsets, "offsets", p.batch);
    offsets = reshape(offsets.to(p.device).to(p.compute), {p.rows, 1});
    samples = empty({p.rows, m}, DType::i64, p.device);
  }
  const Tensor rows = as_rows(p.student.values);
  const Tensor ids = empty({p.rows, k}, DType::i64, p.device);
  const Tensor logprobs = empty({p.rows, k}, p.compute, p.device),
               tail = empty({p.rows, 1}, p.compute, p.device);

  const Int step = std::min(p.rows, options.chunk_rows.value_or(p.device.is_cuda() ? 1024 : 128));
  for (Int first = 0; first < p.rows; first += step) {
    const auto chunk = [&](const Tensor& x) { return slice(x, 0, first, first + step); };
    Tensor z = p.student.is_head()
                   ? losses::head_logits(p.student, chunk(rows), p.vocab, p.compute)
                   : copy_of(narrow(chunk(rows), 1, 0, p.vocab), p.compute, p.device);
    if (options.temperature != 1) z.mul_(1 / options.temperature);
    const bool groups_pay = p.vocab >= 4 * k * kernels::GroupStats::size;
    const Selection top = groups_pay ? select_by_groups(z, k) : select_directly(z, k);
    if (m > 0) chunk(samples).copy_(draw_from_rest(z, top, chunk(offsets), m));
    const auto& [best, columns, rest] = top;
    const Tensor below = best - narrow(best, 1, 0, 1),
                 total = logaddexp(logsumexp(below, 1, true), rest);
    chunk(ids).copy_(columns);
    chunk(logprobs).copy_(below - total);
    chunk(tail).copy_(rest - total);
  }
  return {view(ids, p.batch.appending(k)),
          view(logprobs, p.batch.appending(k)),
          Tail::bucket,
          view(tail, p.batch),
          options.temperature,
          m > 0 ? view(samples, p.batch.appending(m)) : samples};
}

}  // namespace

TopK top_k(const Head& teacher, Int k, const TopKOptions& options) {
  return select_all(teacher, k, options);
}

TopK top_k(const Tensor& teacher, Int k, const TopKOptions& options) {
  return select_all(teacher, k, options);
}

TopK with_samples(const TopK& teacher) {
  const char* op = "with_samples";
  require_integer(op, teacher.samples, "samples");
  require_floating(op, teacher.tail_logprob, "tail_logprob");
  const Shape& shape = teacher.samples.shape();
  const Tensor each = unsqueeze(teacher.tail_logprob, -1) - std::log(teacher.samples.size(-1));
  return {.ids = cat({teacher.ids, teacher.samples}, -1),
          .logprobs = cat({teacher.logprobs, expand(each, shape)}, -1),
          .tail = Tail::drop,
          .temperature = teacher.temperature};
}

}  // namespace fusel
