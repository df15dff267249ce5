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
    : name_(name), moments_(moments) {
  set_lr(lr);
  if (parameters.empty()) fail("{}: the list of parameters is empty", name);
  add_param_group({parameters});
}

void Optimizer::add_param_group(const ParamGroup& group) {
  require_within(name_, "weight_decay", group.weight_decay.value_or(0));
  std::unordered_set<const TensorImpl*> seen;
  for (const Slot& slot : slots_) seen.insert(&impl(slot.parameter));
  for (const Tensor& parameter : group.params) {
    const std::size_t number = seen.size();
    require_floating(name_, parameter, "a parameter");
    if (!parameter.is_leaf() || !parameter.is_contiguous()) {
      fail("{}: parameter {} is not a contiguous leaf; call requires_grad_() after any .to()",
           name_, number);
    }
    if (!seen.insert(&impl(parameter)).second)
      fail("{}: parameter {} is in the list twice", name_, number);
  }
  for (const Tensor& parameter : group.params) {
    slots_.push_back({.parameter = parameter,
                      .moments = std::vector<Tensor>(moments_),
                      .weight_decay = group.weight_decay});
  }
}

/// Throws if the model no longer reads a parameter, so that updating it would have no effect.
void Optimizer::require_in_use(Slot& slot) const {
  const Tensor& p = slot.parameter;
  const ParameterLink* link = impl(p).parameter.get();
  if (link == nullptr || !p.requires_grad()) return;
  const Tensor* member = link->member;
  bool stale = false;
  if (!p.grad().defined()) {
    // Without a member to look at, the sign is that only the module and this slot hold a handle.
    const bool dropped = link->handle_reassigned && TensorImpl::of(p).use_count() <= 2;
    stale = member != nullptr ? member->defined() && member->requires_grad() && !is_same(*member, p)
                              : link->replaced || dropped;
  } else if (member != nullptr && member->defined() && !member->is_leaf()) {
    // A member that is computed from the parameter must be computed again after each step.
    stale = slot.derived.lock() == TensorImpl::of(*member);
    slot.derived = TensorImpl::of(*member);
  }
  if (!stale) return;
  fail(
      "{}: another tensor was assigned in place of the parameter \"{}\"; copy_() the values into "
      "it "
      "under NoGrad, or assign a leaf before making the optimizer",
      name_, link->name);
}

void Optimizer::set_lr(double lr) {
  require_within(name_, "lr", lr);
  lr_ = lr;
}

void Optimizer::step() {
  // All state is made first, so that running out of memory leaves no step half taken.
  for (Slot& slot : slots_) {
    const Tensor& p = slot.parameter;
    require_in_use(slot);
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
  for (const auto& [name, x] : state) {
    if (name.ends_with(".steps") && x.defined() && x.numel() == 1 && x.item<double>() < 0)
      fail("load_state_dict: {} is {}, but cannot be negative", name, x.item<double>());
  }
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
                         .weight_decay = slot.weight_decay.value_or(options_.weight_decay)});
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
  launch_over(slot.parameter, kernels::AdamWUpdate{
                                  .weights = weights(slot.parameter, slot.master),
                                  .first = span(slot.moments[0]),
                                  .second = span(slot.moments[1]),
                                  .rate1 = 1 - options_.beta1,
                                  .rate2 = 1 - options_.beta2,
                                  .eps = options_.eps,
                                  .decay = lr() * slot.weight_decay.value_or(options_.weight_decay),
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
