#include <fusel/losses/detail/problem.h>
#include <fusel/tensor/detail/check.h>

namespace fusel {
namespace {

Loss evaluate(const char* op, const Student& student, const Teacher* teacher,
              const LossOptions& options) {
  const auto method = options.method == Method::dense ? losses::dense_loss : losses::fused_loss;
  return method(losses::make_problem(op, student, teacher, options));
}

template <class T>
void refuse(const char* name, const T& value, const T& usual) {
  if (value == usual) return;
  fail("cross_entropy: {} is set to {}, but it is an option of distill() alone", name, value);
}

}  // namespace

Loss cross_entropy(const Student& student, const Tensor& labels, const LossOptions& options) {
  const LossOptions usual;
  refuse("divergence", options.divergence, usual.divergence);
  refuse("beta", options.beta, usual.beta);
  refuse("temperature", options.temperature, usual.temperature);
  refuse("soft_weight", options.soft_weight, usual.soft_weight);
  refuse("hard_weight", options.hard_weight, usual.hard_weight);
  if (options.labels.defined()) {
    fail("cross_entropy: labels is an option of distill() alone; pass them as the second argument");
  }
  require_defined("cross_entropy", labels, "labels");
  LossOptions hard = options;
  hard.labels = labels;
  hard.hard_weight = 1;
  hard.soft_weight = 0;
  return evaluate("cross_entropy", student, nullptr, hard);
}

Loss distill(const Student& student, const Teacher& teacher, const LossOptions& options) {
  return evaluate("distill", student, &teacher, options);
}

std::string to_string(Divergence divergence) {
  constexpr std::array names{"cross_entropy", "forward_kl", "reverse_kl", "jsd"};
  return names.at(static_cast<std::size_t>(divergence));
}

std::string to_string(Tail tail) {
  constexpr std::array names{"bucket", "drop", "renormalize_teacher", "renormalize_both"};
  return names.at(static_cast<std::size_t>(tail));
}

}  // namespace fusel
