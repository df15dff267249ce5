#include <fusel/losses/detail/fused.h>
#include <fusel/losses/detail/reference.h>
#include <fusel/losses/kernels/math/divergences.h>
#include <fusel/ops/detail/raw.h>

namespace fusel {
namespace {

Loss evaluate(const char* op, const Student& student, const Teacher* teacher,
              const LossOptions& options) {
  losses::Problem problem = losses::make_problem(op, student, teacher, options);
  if (options.method == Method::dense) return losses::reference_loss(std::move(problem), options);

  const losses::Side inputs = problem.student;
  problem.wanted = {needs_grad(inputs.values), needs_grad(inputs.weight), needs_grad(inputs.bias)};
  auto [loss, saved] = losses::fused_forward(std::move(problem), options);
  if (!saved.problem.wanted.any()) return loss;
  const Recording recording{.inputs = {inputs.values, inputs.weight, inputs.bias},
                            .saved = saved.release()};
  loss.value = record(op, loss.value, recording, [rest = std::move(saved)](const Backward& pass) {
    const auto tensor = [&](std::size_t i) { return pass.saved(i); };
    return losses::fused_backward(rest.with(tensor), pass.grad(), pass.retained()).list();
  });
  return loss;
}

}  // namespace

Loss cross_entropy(const Student& student, const Tensor& labels, const LossOptions& options) {
  return evaluate("cross_entropy", student, nullptr, losses::hard_term_only(labels, options));
}

Loss distill(const Student& student, const Teacher& teacher, const LossOptions& options) {
  return evaluate("distill", student, &teacher, options);
}

std::vector<Divergence> all_divergences() {
  std::vector<Divergence> all;
  for (int i = 0; kernels::traits_of(static_cast<Divergence>(i)).name != nullptr; ++i)
    all.push_back(static_cast<Divergence>(i));
  return all;
}

std::vector<Tail> all_tails() {
  return {Tail::bucket, Tail::drop, Tail::renormalize_teacher, Tail::renormalize_both};
}

std::string to_string(Divergence divergence) {
  const char* name = kernels::traits_of(divergence).name;
  if (name == nullptr) fail("to_string: there is no divergence {}", static_cast<int>(divergence));
  return name;
}

std::string to_string(Tail tail) {
  constexpr std::array names{"bucket", "drop", "renormalize_teacher", "renormalize_both"};
  return names.at(static_cast<std::size_t>(tail));
}

std::string to_string(Reduction reduction) {
  return std::array{"mean", "sum", "none"}.at(static_cast<std::size_t>(reduction));
}

std::string to_string(Method method) {
  return std::array{"fused", "dense"}.at(static_cast<std::size_t>(method));
}

}  // namespace fusel
