#include <fusel/nn/detail/state.h>
#include <fusel/nn/optim/buckets.h>
#include <fusel/nn/optim/shared.h>

#include <unordered_set>

namespace fusel::nn {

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

std::vector<Tensor> Optimizer::parameters() const {
  std::vector<Tensor> all(slots_.size());
  std::ranges::transform(slots_, all.begin(), &Slot::parameter);
  return all;
}

void Optimizer::set_lr(double lr) {
  require_within(name_, "lr", lr);
  lr_ = lr;
}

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

StateDict Optimizer::state_of(const Slot& slot) {
  StateDict state;
  if (size_of(slot.parameter.dtype()) == 2) state["master"] = slot.master;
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
    for (const auto& [name, x] : state_of(slot))
      state[slot.name + "." + name] = follow(x, slot.parameter);
  }
  return state;
}

void Optimizer::load_state_dict(const StateDict& state) {
  StateDict shapes;
  for (const Slot& slot : slots_) {
    shapes[slot.name + ".steps"] = empty({});
    for (const auto& [name, x] : state_of(slot)) shapes[slot.name + "." + name] = slot.parameter;
  }
  match_keys(shapes, state);
  for (const auto& [name, x] : state) {
    if (name.ends_with(".steps") && x.item<double>() < 0)
      fail("load_state_dict: {} is {}, but cannot be negative", name, x.item<double>());
  }

  std::vector<Slot>& owned = buckets_ ? shards_ : slots_;
  for (Slot& slot : owned) make_state(slot);
  for (std::size_t i = 0; i < owned.size(); ++i) {
    for (const auto& [name, own] : state_of(owned[i])) {
      const Tensor whole = state.at(owned[i].name + "." + name).detach();
      own.copy_(buckets_ ? buckets_->shards()[i].of(packed(whole)) : whole);
    }
  }
  for (Slot& slot : slots_) slot.steps = state.at(slot.name + ".steps").item<Int>();
}

void Optimizer::zero_grad() {
  if (buckets_) buckets_->drop();
  for (const Slot& slot : slots_) slot.parameter.set_grad({});
}

}  // namespace fusel::nn
