#include <fusel/nn/optim/shared.h>

namespace fusel::nn {

SGD::SGD(const ParamList& parameters, const SGDOptions& options)
    : Optimizer("SGD", parameters, options.lr, options.momentum != 0 ? 1 : 0), options_(options) {
  require_within("SGD", "momentum", options.momentum, 1);
  require_within("SGD", "weight_decay", options.weight_decay);
}

void SGD::update(const Slot& slot) {
  const Tensor& p = slot.parameter;
  launch(p.device(), {1, p.numel(), compute_dtype(p.dtype())},
         kernels::SgdUpdate{.weights = weights(p, slot.master),
                            .velocity = span(slot.moments.empty() ? Tensor{} : slot.moments[0]),
                            .lr = lr() * slot.lr_factor,
                            .momentum = options_.momentum,
                            .weight_decay = slot.weight_decay.value_or(options_.weight_decay)});
}

}  // namespace fusel::nn
