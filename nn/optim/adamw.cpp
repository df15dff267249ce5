#include <fusel/nn/optim/shared.h>

namespace fusel::nn {

AdamW::AdamW(const ParamList& parameters, const AdamWOptions& options)
    : Optimizer("AdamW", parameters, options.lr, 2), options_(options) {
  require_within("AdamW", "beta1", options.beta1, 1);
  require_within("AdamW", "beta2", options.beta2, 1);
  require_within("AdamW", "eps", options.eps);
  require_within("AdamW", "weight_decay", options.weight_decay);
}

void AdamW::update_all(const std::vector<const Slot*>& slots, const Tensor& factor) {
  std::vector<Tensor> parameters, factors;
  for (const Slot* slot : slots) {
    const Tensor& p = parameters.emplace_back(slot->parameter);
    factors.push_back(factor.defined() ? follow(factor, p) : factor);
  }
  const auto kernel_of = [&](std::size_t i) {
    const Slot& slot = *slots[i];
    const auto bias_correction = [&](double beta) { return 1 - std::pow(beta, slot.steps); };
    return kernels::AdamWUpdate{
        .weights = weights(slot.parameter, slot.master),
        .first = span(slot.moments[0]),
        .second = span(slot.moments[1]),
        .grad_factor = span(factors[i]).data,
        .rate1 = 1 - options_.beta1,
        .rate2 = 1 - options_.beta2,
        .eps = options_.eps,
        .decay = lr() * slot.lr_factor * slot.weight_decay.value_or(options_.weight_decay),
        .step_size = lr() * slot.lr_factor / bias_correction(options_.beta1),
        .second_scale = 1 / bias_correction(options_.beta2)};
  };
  in_lists(parameters, kernel_of, [](const auto& list, kernels::Grid grid, Device device) {
    launch(device, grid, kernels::ForEach<kernels::AdamWUpdate>{list});
  });
}

}  // namespace fusel::nn
