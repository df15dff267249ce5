// The members of Optimizer that only data parallelism uses. The update rules know nothing of it, as
// a shard is a slot whose parameter is a piece of a real one.

#include <fusel/nn/optim/buckets.h>
#include <fusel/nn/optim/shared.h>

namespace fusel::nn {

void Optimizer::distribute(const dist::Communicator& world, Int bucket_size) {
  if (world.size() == 1) return;
  if (!is_elementwise())
    fail("{}: distribute() would cut the parameters, but this rule is not elementwise", name_);
  if (buckets_ || std::ranges::any_of(slots_, [](const Slot& slot) { return slot.steps > 0; }))
    fail("{}: call distribute() once, before the first step() or load_state_dict()", name_);
  buckets_ = std::make_shared<Buckets>(world, parameters(), bucket_size);
  for (const Buckets::Shard& shard : buckets_->shards()) {
    const Slot& whole = slots_[shard.parameter];
    shards_.push_back({.name = whole.name,
                       .parameter = shard.of(whole.parameter),
                       .moments = std::vector<Tensor>(moments_),
                       .weight_decay = whole.weight_decay,
                       .lr_factor = whole.lr_factor});
  }
}

void Optimizer::set_requires_gradient_sync(bool required) {
  if (buckets_) buckets_->overlaps = required;
}

void Optimizer::reduce_into_shards() {
  const std::vector<bool> used = buckets_->reduce();
  for (std::size_t s = 0; s < shards_.size(); ++s) {
    const Buckets::Shard& shard = buckets_->shards()[s];
    const Slot& whole = slots_[shard.parameter];
    if (impl(shards_[s].parameter).storage != impl(whole.parameter).storage)
      fail("{}: a parameter has moved since distribute(); call Module::to() before it", name_);
    shards_[s].parameter.set_grad(used[shard.parameter] ? shard.grad : Tensor{});
    shards_[s].steps = whole.steps;
  }
  for (std::size_t i = 0; i < slots_.size(); ++i) slots_[i].steps += used[i] ? 1 : 0;
}

/// It passes through the device a bucket at a time, so no GPU ever holds it all.
StateDict Optimizer::gather_state() const {
  StateDict state;
  std::map<std::string, std::vector<Tensor>> kinds;  // "moment1" and so on, of each parameter
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    const Tensor& p = slots_[i].parameter;
    for (const auto& [name, x] : state_of(slots_[i])) {
      kinds[name].resize(slots_.size());
      if (buckets_->world().rank() != 0) continue;
      state[slots_[i].name + "." + name] = kinds[name][i] =
          empty(p.shape(), compute_dtype(p.dtype()));
    }
  }
  for (const auto& [name, wholes] : kinds) {
    std::vector<Tensor> own;
    for (Slot shard : shards_) {
      make_state(shard);
      own.push_back(state_of(shard)[name]);
    }
    buckets_->gather(wholes, own, true);
  }
  return state;
}

}  // namespace fusel::nn
