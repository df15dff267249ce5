// The members of Optimizer that only data parallelism uses. The update rules know nothing of it, as
// a shard is a slot whose parameter is a piece of a real one.

#include <fusel/nn/detail/state.h>
#include <fusel/nn/optim/buckets.h>
#include <fusel/nn/optim/shared.h>

namespace fusel::nn {
namespace {

std::vector<std::string> state_names(int moments, bool has_master) {
  std::vector<std::string> names;
  if (has_master) names.emplace_back("master");
  for (int m = 1; m <= moments; ++m) names.push_back(fmt::format("moment{}", m));
  return names;
}

bool has_master(const Tensor& parameter) { return size_of(parameter.dtype()) == 2; }

}  // namespace

void Optimizer::distribute(const dist::Communicator& world, Int bucket_size) {
  if (world.size() == 1) return;
  if (!is_elementwise())
    fail("{}: distribute() would cut the parameters, but this rule is not elementwise", name_);
  if (buckets_ || std::ranges::any_of(slots_, [](const Slot& slot) { return slot.steps > 0; }))
    fail("{}: call distribute() once, before the first step() or load_state_dict()", name_);
  buckets_ = std::make_shared<Buckets>(world, parameters(), bucket_size);
  for (const Buckets::Piece& piece : buckets_->shards()) {
    const Slot& whole = slots_[piece.parameter];
    shards_.push_back({.parameter = piece.of(whole.parameter),
                       .moments = std::vector<Tensor>(moments_),
                       .weight_decay = whole.weight_decay,
                       .lr_factor = whole.lr_factor});
  }
}

void Optimizer::set_requires_gradient_sync(bool required) {
  if (buckets_) buckets_->overlaps = required;
}

void Optimizer::reduce_into_shards() {
  const Buckets::Reduced reduced = buckets_->reduce();
  for (std::size_t s = 0; s < shards_.size(); ++s) {
    const Buckets::Piece& piece = buckets_->shards()[s];
    const Slot& whole = slots_[piece.parameter];
    if (impl(shards_[s].parameter).storage != impl(whole.parameter).storage)
      fail("{}: a parameter has moved since distribute(); call Module::to() before it", name_);
    shards_[s].parameter.set_grad(reduced.used[piece.parameter] ? reduced.grads[s] : Tensor{});
    shards_[s].steps = whole.steps;
  }
  for (std::size_t i = 0; i < slots_.size(); ++i) slots_[i].steps += reduced.used[i] ? 1 : 0;
}

/// It passes through the device a bucket at a time, so no GPU ever holds it all.
StateDict Optimizer::gather_state() const {
  const bool any_master = std::ranges::any_of(slots_, has_master, &Slot::parameter);
  StateDict state;
  for (const std::string& name : state_names(moments_, any_master)) {
    std::vector<Tensor> wholes(slots_.size()), own;
    for (std::size_t i = 0; i < slots_.size() && buckets_->world().rank() == 0; ++i) {
      const Tensor& p = slots_[i].parameter;
      if (name == "master" && !has_master(p)) continue;
      state[slots_[i].name + "." + name] = wholes[i] = empty(p.shape(), compute_dtype(p.dtype()));
    }
    own.reserve(shards_.size());
    for (const Slot& shard : shards_) own.push_back(state_of(shard)[name]);
    buckets_->gather(wholes, own, true);
  }
  return state;
}

void Optimizer::load_shards(const StateDict& state) {
  StateDict shapes;
  for (const Slot& slot : slots_) {
    shapes[slot.name + ".steps"] = empty({});
    for (const std::string& name : state_names(moments_, has_master(slot.parameter)))
      shapes[slot.name + "." + name] = slot.parameter;
  }
  require_matching(shapes, state);
  for (std::size_t s = 0; s < shards_.size(); ++s) {
    const Buckets::Piece& piece = buckets_->shards()[s];
    for (const auto& [name, own] : state_of(shards_[s]))
      own.copy_(piece.of(packed(state.at(slots_[piece.parameter].name + "." + name))));
  }
}

}  // namespace fusel::nn
