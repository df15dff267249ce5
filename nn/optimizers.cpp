#include <fusel/autograd/grad_mode.h>
#include <fusel/nn/detail/state.h>
#include <fusel/nn/kernels/update.h>
#include <fusel/nn/optimizers.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/unary.h>
#include <fusel/tensor/backend/launch.h>
#include <fusel/tensor/factories.h>

#include <unordered_set>

namespace fusel::nn {
namespace {

void require_within(const char* op, const char* name, double value,
                    double limit = kernels::infinity<double>()) {
  if (value >= 0 && value < limit) return;
  fail("{}: {} must be in [0, {}), but is {}", op, name, limit, value);
}

kernels::Weights weights(const Tensor& parameter, const Tensor& master) {
  return {span(parameter), span(master), span(parameter.grad())};
}

template <class Kernel>
void launch_over(const Tensor& parameter, const Kernel& kernel) {
  launch(parameter.device(), {1, parameter.numel(), compute_dtype(parameter.dtype())}, kernel);
}

/// `state` in the dtype and on the device that `parameter` now needs; zeros at first.
Tensor follow(const Tensor& state, const Tensor& parameter) {
  const DType dtype = compute_dtype(parameter.dtype());
  return state.defined() ? state.to(dtype).to(parameter.device())
                         : zeros(parameter.shape(), dtype, parameter.device());
}

}  // namespace

Optimizer::Optimizer(const char* name, const std::vector<Tensor>& parameters, double lr,
                     int moments)
    : name_(name) {
  set_lr(lr);
  if (parameters.empty()) fail("{}: the list of parameters is empty", name);
  std::unordered_set<const TensorImpl*> seen;
  for (const Tensor& parameter : parameters) {
    require_floating(name, parameter, "a parameter");
    if (!parameter.is_leaf() || !parameter.is_contiguous()) {
      fail("{}: parameter {} is not a contiguous leaf; call requires_grad_() after any .to()", name,
           slots_.size());
    }
    if (!seen.insert(&impl(parameter)).second) {
      fail("{}: parameter {} is in the list twice", name, slots_.size());
    }
    slots_.push_back({.parameter = parameter, .moments = std::vector<Tensor>(moments)});
  }
}

void Optimizer::set_lr(double lr) {
  require_within(name_, "lr", lr);
  lr_ = lr;
}

void Optimizer::step() {
  // All state is made first, so that running out of memory leaves no step half taken.
  for (Slot& slot : slots_) {
    const Tensor& p = slot.parameter;
    if (!p.grad().defined()) continue;
    require_alike(name_, p, "a parameter", p.grad(), "its gradient");
    make_state(slot);
  }
  for (Slot& slot : slots_) {
    if (!slot.parameter.grad().defined()) continue;
    ++slot.steps;
    ++impl(slot.parameter).storage->version;
    update(slot);
  }
}

void Optimizer::make_state(Slot& slot) {
  const Tensor& p = slot.parameter;
  for (Tensor& moment : slot.moments) moment = follow(moment, p);
  slot.master = size_of(p.dtype()) == 2 ? follow(slot.master, p) : Tensor{};
}

StateDict Optimizer::state_dict() const {
  StateDict state;
  for (std::size_t i = 0; Slot slot : slots_) {
    make_state(slot);
    state[fmt::format("{}.steps", i)] = from_vector(std::vector{slot.steps}, {});
    if (slot.master.defined()) state[fmt::format("{}.master", i)] = slot.master;
    for (std::size_t m = 0; m < slot.moments.size(); ++m)
      state[fmt::format("{}.moment{}", i, m + 1)] = slot.moments[m];
    ++i;
  }
  return state;
}

void Optimizer::load_state_dict(const StateDict& state) {
  for (Slot& slot : slots_) make_state(slot);
  StateDict own = state_dict();
  copy_state(own, state);
  for (std::size_t i = 0; Slot & slot : slots_)
    slot.steps = own[fmt::format("{}.steps", i++)].item<std::int64_t>();
}

void Optimizer::zero_grad() {
  for (const Slot& slot : slots_) slot.parameter.set_grad({});
}

SGD::SGD(const std::vector<Tensor>& parameters, const SGDOptions& options)
    : Optimizer("SGD", parameters, options.lr, options.momentum != 0 ? 1 : 0), options_(options) {
  require_within("SGD", "momentum", options.momentum, 1);
  require_within("SGD", "weight_decay", options.weight_decay);
}

void SGD::update(const Slot& slot) {
  launch_over(
      slot.parameter,
      kernels::SgdUpdate{.weights = weights(slot.parameter, slot.master),
                         .velocity = span(slot.moments.empty() ? Tensor{} : slot.moments[0]),
                         .lr = lr(),
                         .momentum = options_.momentum,
                         .weight_decay = options_.weight_decay});
}

AdamW::AdamW(const std::vector<Tensor>& parameters, const AdamWOptions& options)
    : Optimizer("AdamW", parameters, options.lr, 2), options_(options) {
  require_within("AdamW", "beta1", options.beta1, 1);
  require_within("AdamW", "beta2", options.beta2, 1);
  require_within("AdamW", "eps", options.eps);
  require_within("AdamW", "weight_decay", options.weight_decay);
}

void AdamW::update(const Slot& slot) {
  const auto warmed = [&](double beta) { return 1 - std::pow(beta, slot.steps); };
  launch_over(slot.parameter, kernels::AdamWUpdate{.weights = weights(slot.parameter, slot.master),
                                                   .first = span(slot.moments[0]),
                                                   .second = span(slot.moments[1]),
                                                   .rate1 = 1 - options_.beta1,
                                                   .rate2 = 1 - options_.beta2,
                                                   .eps = options_.eps,
                                                   .decay = lr() * options_.weight_decay,
                                                   .step_size = lr() / warmed(options_.beta1),
                                                   .second_scale = 1 / warmed(options_.beta2)});
}

Tensor clip_grad_norm_(const std::vector<Tensor>& parameters, double max_norm) {
  if (!(max_norm > 0)) fail("clip_grad_norm_: max_norm must be positive, but is {}", max_norm);
  const NoGrad no_grad;
  std::vector<Tensor> grads;
  Tensor squares;
  for (const Tensor& parameter : parameters) {
    require_defined("clip_grad_norm_", parameter, "a parameter");
    if (!parameter.grad().defined()) continue;
    const Tensor own = sum_of_squares(grads.emplace_back(parameter.grad()));
    squares = squares.defined() ? squares + own.to(squares.device()) : own;
  }
  if (grads.empty()) return zeros({});
  Tensor norm = sqrt(squares);
  const Tensor factor = minimum(max_norm / (norm + 1e-6), 1);
  for (const Tensor& grad : grads) grad.mul_(factor.to(grad.device()));
  return norm;
}

}  // namespace fusel::nn
