#include <fusel/autograd/grad_mode.h>
#include <fusel/nn/detail/buckets.h>
#include <fusel/nn/detail/state.h>
#include <fusel/nn/kernels/multi_tensor.h>
#include <fusel/nn/kernels/update.h>
#include <fusel/nn/optimizers.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/copies.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/reduce.h>
#include <fusel/ops/unary.h>
#include <fusel/tensor/backend/launch.h>
#include <fusel/tensor/factories.h>

#include <span>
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

/// Calls run(list, grid, device) with item_of(i) for each of the tensors. A list's tensors share a
/// device and a compute type.
template <class ItemOf, class Run>
void in_lists(const std::vector<Tensor>& tensors, ItemOf item_of, Run run) {
  using List = kernels::TensorList<decltype(item_of(0))>;
  const auto kind = [&](std::size_t i) {
    return std::pair{tensors[i].device(), compute_dtype(tensors[i].dtype())};
  };
  for (std::size_t i = 0; i < tensors.size();) {
    const auto shared = kind(i);
    List list{};
    for (; i < tensors.size() && kind(i) == shared && list.count < List::capacity; ++i)
      list.add(item_of(i), tensors[i].numel());
    run(list, kernels::Grid{list.rows(), List::row_length, shared.second}, shared.first);
  }
}

Tensor joint_sum_of_squares(const std::vector<Tensor>& tensors) {
  const Device home = tensors[0].device();
  // The CPU has no launches to save, and this order lets older runs resume to the same bits.
  if (home.is_cpu()) {
    Tensor total = sum_of_squares(tensors[0]);
    for (const Tensor& x : std::span(tensors).subspan(1))
      total = total + sum_of_squares(x).to(home);
    return total;
  }
  std::vector<Tensor> sums;
  in_lists(
      tensors, [&](std::size_t i) { return span(tensors[i]); },
      [&](const auto& list, kernels::Grid grid, Device device) {
        const Tensor own = empty({grid.rows}, grid.compute, device);
        launch(device, grid, kernels::SumSquares{list, span(own)});
        sums.push_back(own.to(home));
      });
  return sum(cat(sums, 0));
}

struct Clipping {
  Tensor norm, factor;
};

/// With `buckets`, the parameters are this rank's shards, and the norm is that of all ranks'.
Clipping clipping(const char* op, const std::vector<Tensor>& parameters, double max_norm,
                  const Buckets* buckets = nullptr) {
  if (!(max_norm > 0)) fail("{}: max_norm must be positive, but is {}", op, max_norm);
  std::vector<Tensor> grads;
  for (const Tensor& parameter : parameters) {
    require_defined(op, parameter, "a parameter");
    if (parameter.grad().defined()) grads.push_back(parameter.grad());
  }
  if (grads.empty() && buckets == nullptr) return {zeros({}), {}};
  Tensor squares = grads.empty() ? Tensor{} : joint_sum_of_squares(grads);
  if (buckets != nullptr) squares = buckets->sum_over_ranks(squares);
  const Tensor norm = sqrt(squares);
  return {norm, minimum(max_norm / (norm + 1e-6), 1)};
}

void scale_grad(const Tensor& parameter, const Tensor& factor) {
  const Tensor grad = parameter.grad();
  if (grad.defined() && factor.defined()) grad.mul_(factor.to(grad.device()));
}

}  // namespace

Optimizer::Optimizer(const char* name, const ParamList& parameters, double lr, int moments)
    : name_(name), moments_(moments) {
  set_lr(lr);
  if (parameters.empty()) fail("{}: the list of parameters is empty", name);
  add_param_group({parameters});
}

void Optimizer::add_param_group(const ParamGroup& group) {
  if (buckets_) fail("{}: add_param_group() must come before distribute()", name_);
  require_within(name_, "weight_decay", group.weight_decay.value_or(0));
  require_within(name_, "lr", group.lr.value_or(0));
  if (group.lr && lr_ == 0)
    fail("{}: a group's lr follows the optimizer's, which cannot be 0 now", name_);
  std::vector<Slot> slots = slots_;
  for (const auto& [name, parameter] : group.params) {
    require_floating(name_, parameter, "a parameter");
    slots.push_back({.name = name.empty() ? std::to_string(slots.size()) : name,
                     .parameter = parameter,
                     .moments = std::vector<Tensor>(moments_),
                     .weight_decay = group.weight_decay,
                     .lr_factor = group.lr ? *group.lr / lr_ : 1});
  }
  std::unordered_set<const TensorImpl*> tensors;
  std::unordered_set<std::string> names;
  for (const Slot& slot : slots) {
    if (!slot.parameter.is_leaf() || !slot.parameter.is_contiguous()) {
      fail("{}: parameter {} is not a contiguous leaf; call requires_grad_() after any .to()",
           name_, slot.name);
    }
    if (!tensors.insert(&impl(slot.parameter)).second || !names.insert(slot.name).second)
      fail("{}: parameter {} is in the list twice", name_, slot.name);
  }
  slots_ = std::move(slots);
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
      "it under NoGrad, or assign a leaf before making the optimizer",
      name_, link->name);
}

void Optimizer::set_lr(double lr) {
  require_within(name_, "lr", lr);
  lr_ = lr;
}

void Optimizer::step() { take_step({}); }

Tensor Optimizer::clip_and_step(double max_norm) { return take_step(max_norm); }

Tensor Optimizer::take_step(std::optional<double> max_norm) {
  for (Slot& slot : slots_) require_in_use(slot);
  if (buckets_) reduce_into_shards();
  std::vector<Slot>& owned = buckets_ ? shards_ : slots_;
  // All state is made first, so that running out of memory leaves no step half taken.
  std::vector<Slot*> due;
  std::vector<Tensor> parameters;
  for (Slot& slot : owned) {
    const Tensor& p = slot.parameter;
    if (!p.grad().defined()) continue;
    require_same_device(name_, p, "a parameter", p.grad(), "its gradient");
    make_state(slot);
    due.push_back(&slot);
    parameters.push_back(p);
  }
  const auto [norm, factor] =
      max_norm ? clipping(name_, parameters, *max_norm, buckets_.get()) : Clipping{};
  for (Slot* slot : due) {
    ++slot->steps;
    ++impl(slot->parameter).storage->version;
  }
  update_all({due.begin(), due.end()}, factor);
  if (buckets_) buckets_->share_parameters();
  return norm;
}

void Optimizer::update_all(const std::vector<const Slot*>& slots, const Tensor& factor) {
  for (const Slot* slot : slots) {
    scale_grad(slot->parameter, factor);
    update(*slot);
  }
}

void Optimizer::make_state(Slot& slot) {
  const Tensor& p = slot.parameter;
  for (Tensor& moment : slot.moments) moment = follow(moment, p);
  slot.master = size_of(p.dtype()) == 2 ? follow(slot.master, p) : Tensor{};
}

StateDict Optimizer::state_of(Slot slot) {
  make_state(slot);
  StateDict state;
  if (slot.master.defined()) state["master"] = slot.master;
  for (std::size_t m = 0; m < slot.moments.size(); ++m)
    state[fmt::format("moment{}", m + 1)] = slot.moments[m];
  return state;
}

StateDict Optimizer::state_dict() const {
  StateDict state = buckets_ ? gather_state() : StateDict{};
  if (buckets_ && buckets_->world().rank() != 0) return {};
  for (const Slot& slot : slots_) {
    state[slot.name + ".steps"] = from_vector(std::vector{slot.steps}, {});
    if (buckets_) continue;
    for (const auto& [name, x] : state_of(slot)) state[slot.name + "." + name] = x;
  }
  return state;
}

void Optimizer::load_state_dict(const StateDict& state) {
  for (const auto& [name, x] : state) {
    if (name.ends_with(".steps") && x.defined() && x.numel() == 1 && x.item<double>() < 0)
      fail("load_state_dict: {} is {}, but cannot be negative", name, x.item<double>());
  }
  for (Slot& slot : buckets_ ? shards_ : slots_) make_state(slot);
  buckets_ ? load_shards(state) : copy_state(state_dict(), state);
  for (Slot& slot : slots_) slot.steps = state.at(slot.name + ".steps").item<std::int64_t>();
}

void Optimizer::zero_grad() {
  if (buckets_) buckets_->drop();
  for (const Slot& slot : slots_) slot.parameter.set_grad({});
}

SGD::SGD(const ParamList& parameters, const SGDOptions& options)
    : Optimizer("SGD", parameters, options.lr, options.momentum != 0 ? 1 : 0), options_(options) {
  require_within("SGD", "momentum", options.momentum, 1);
  require_within("SGD", "weight_decay", options.weight_decay);
}

void SGD::update(const Slot& slot) {
  launch_over(
      slot.parameter,
      kernels::SgdUpdate{.weights = weights(slot.parameter, slot.master),
                         .velocity = span(slot.moments.empty() ? Tensor{} : slot.moments[0]),
                         .lr = lr() * slot.lr_factor,
                         .momentum = options_.momentum,
                         .weight_decay = slot.weight_decay.value_or(options_.weight_decay)});
}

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
    const auto warmed = [&](double beta) { return 1 - std::pow(beta, slot.steps); };
    return kernels::AdamWUpdate{
        .weights = weights(slot.parameter, slot.master),
        .first = span(slot.moments[0]),
        .second = span(slot.moments[1]),
        .grad_factor = span(factors[i]).data,
        .rate1 = 1 - options_.beta1,
        .rate2 = 1 - options_.beta2,
        .eps = options_.eps,
        .decay = lr() * slot.lr_factor * slot.weight_decay.value_or(options_.weight_decay),
        .step_size = lr() * slot.lr_factor / warmed(options_.beta1),
        .second_scale = 1 / warmed(options_.beta2)};
  };
  in_lists(parameters, kernel_of, [](const auto& list, kernels::Grid grid, Device device) {
    launch(device, grid, kernels::ForEach<kernels::AdamWUpdate>{list});
  });
}

Tensor clip_grad_norm_(const std::vector<Tensor>& parameters, double max_norm) {
  const auto [norm, factor] = clipping("clip_grad_norm_", parameters, max_norm);
  for (const Tensor& parameter : parameters) scale_grad(parameter, factor);
  return norm;
}

}  // namespace fusel::nn
