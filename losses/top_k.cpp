#include <fusel/autograd/grad_mode.h>
#include <fusel/losses/detail/reference.h>
#include <fusel/losses/top_k.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/indexing.h>
#include <fusel/ops/reduce.h>
#include <fusel/ops/softmax.h>
#include <fusel/ops/views.h>
#include <fusel/tensor/factories.h>

namespace fusel {

TopK top_k(const Head& teacher, std::int64_t k, const TopKOptions& options) {
  const NoGrad no_grad;
  const losses::Problem p = losses::make_problem("top_k", teacher, nullptr,
                                                 {.temperature = options.temperature,
                                                  .vocab_size = options.vocab_size,
                                                  .chunk_rows = options.chunk_rows});
  const std::int64_t most = std::min(p.vocab, max_top_k);
  if (k < 1 || k > most) fail("top_k: k is {}, but must be in [1, {}]", k, most);
  const Tensor hidden = reshape(teacher.hidden, {p.rows, teacher.hidden.size(-1)});
  const Tensor ids = empty({p.rows, k}, DType::i64, p.device);
  const Tensor logprobs = empty({p.rows, k}, p.compute, p.device),
               tail = empty({p.rows, 1}, p.compute, p.device);

  const std::int64_t step =
      std::min(p.rows, options.chunk_rows.value_or(p.device.is_cuda() ? 512 : 128));
  for (std::int64_t first = 0; first < p.rows; first += step) {
    const auto chunk = [&](const Tensor& x) { return slice(x, 0, first, first + step); };
    Tensor z = losses::reference_logits(p.student, chunk(hidden), p.vocab, p.compute);
    if (options.temperature != 1) z.mul_(1 / options.temperature);
    const auto [best, columns] = topk(z, k);
    const Tensor rest = logsumexp(scatter(z, 1, columns, -kernels::infinity<double>()), 1, true);
    // The sums are relative to the largest logit, so that large logits cost no precision.
    const Tensor top = narrow(best, 1, 0, 1),
                 total = logaddexp(logsumexp(best - top, 1, true), rest - top);
    chunk(ids).copy_(columns);
    chunk(logprobs).copy_(best - top - total);
    chunk(tail).copy_(rest - top - total);
  }
  return {view(ids, p.batch.appending(k)), view(logprobs, p.batch.appending(k)), Tail::bucket,
          view(tail, p.batch)};
}

}  // namespace fusel
