#include <fusel/losses/detail/fused.h>
#include <fusel/losses/detail/reference.h>
#include <fusel/ops/detail/raw.h>

namespace fusel {
namespace losses {

Problem log_probs_problem(const Student& student, const Tensor& ids, const LogProbsOptions& o,
                          Problem::Allocate allocate) {
  const LossOptions options{.temperature = o.temperature,
                            .weights = o.weights,
                            .vocab_size = o.vocab_size,
                            .reduction = Reduction::none,
                            .method = o.method,
                            .chunk_rows = o.chunk_rows};
  Problem problem = make_problem("log_probs", student, nullptr, options);
  take_ids(problem, ids, "ids");
  problem.target = Target::ids;
  problem.allocate = allocate;
  mask_rows(problem, options);
  return problem;
}

std::pair<LogProbs, Saved> log_probs_forward(const Problem& p, bool with_entropy) try {
  // The kernel writes nothing for an empty slot or a skipped row.
  LogProbs result{.values = p.new_result(p.ids.shape(), p.compute).zero_(),
                  .entropy = with_entropy ? p.new_result(p.batch, p.compute).zero_() : Tensor{},
                  .argmax = p.new_result(p.batch, DType::i64).fill_(-1)};
  Pass pass(p);
  pass.args.log_probs = {.values = span(result.values),
                         .entropy = span(result.entropy),
                         .argmax = data_of<Index>(result.argmax)};
  pass.run();
  return {result, save(pass, p.wanted, with_entropy)};
} catch (const OutOfMemory& error) {
  advise_on_memory(p, error);
}

PerInput<Tensor> log_probs_backward(Saved saved, const LogProbs& upstream, bool retained) {
  Problem& p = saved.problem;
  p.entropy_gradient = upstream.entropy.defined();
  if (!saved.recompute && !p.entropy_gradient && upstream.values.defined())
    return fused_backward(std::move(saved), upstream.values, retained);
  try {
    const Tensor values = upstream.values.defined() ? packed(upstream.values)
                                                    : zeros(p.ids.shape(), p.compute, p.device);
    const Tensor entropy = p.entropy_gradient ? packed(upstream.entropy) : Tensor{};
    const kernels::MutedErrorFlags muted;
    Pass pass(p, values);
    pass.args.upstream = {};  // It is no factor of the whole row here.
    pass.args.log_probs = {.grad_values = span(values), .grad_entropy = span(entropy)};
    pass.run();
    return pass.grads;
  } catch (const OutOfMemory& error) {
    advise_on_memory(p, error);
  }
}

}  // namespace losses

LogProbs log_probs(const Student& student, const Tensor& ids, const LogProbsOptions& options) {
  losses::Problem problem = losses::log_probs_problem(student, ids, options);
  if (options.method == Method::dense) return losses::reference_log_probs(problem, options.entropy);

  const losses::Side inputs = problem.student;
  problem.wanted = {needs_grad(inputs.values), needs_grad(inputs.weight), needs_grad(inputs.bias)};
  auto [result, saved] = losses::log_probs_forward(problem, options.entropy);
  std::vector outputs{result.values};
  if (options.entropy) outputs.push_back(result.entropy);

  const Recording recording{.inputs = {inputs.values, inputs.weight, inputs.bias},
                            .saved = saved.release()};
  auto backward = [rest = std::move(saved), entropy = options.entropy](const Backward& pass) {
    const auto tensor = [&](std::size_t i) { return pass.saved(i); };
    const LogProbs upstream{pass.grad(0), entropy ? pass.grad(1) : Tensor{}};
    return losses::log_probs_backward(rest.with(tensor), upstream, pass.retained()).list();
  };
  outputs = record("log_probs", outputs, recording, std::move(backward));
  result.values = outputs[0];
  if (options.entropy) result.entropy = outputs[1];
  return result;
}

}  // namespace fusel
