#include <fusel/autograd/checkpoint.h>
#include <fusel/autograd/detail/node.h>
#include <fusel/tensor/detail/fail.h>
#include <fusel/tensor/detail/impl.h>

namespace fusel {
namespace {

thread_local Segment* running = nullptr;

[[noreturn]] void refuse_other_ops() {
  fail("checkpoint: the function ran other ops in backward than it did at first");
}

}  // namespace

void Segment::watch(const std::vector<Tensor>& tensors) {
  for (const Tensor& x : tensors) {
    if (x.defined()) watched_.emplace_back(impl(x).storage, 0);
  }
}

Tensor Segment::call() {
  const std::shared_ptr<void> restore(
      nullptr, [outer = std::exchange(running, this)](void*) { running = outer; });
  Tensor result;
  draws_.run([&] { result = function_(inputs_); });
  return result;
}

Tensor Segment::run() {
  watch(inputs_);
  Tensor result = call();
  for (auto& [weak, version] : watched_) {
    if (const auto storage = weak.lock()) version = storage->version;
  }
  return result;
}

void Segment::recompute() {
  for (const auto& [weak, version] : watched_) {
    if (const auto storage = weak.lock(); storage && storage->version != version)
      fail("backward: a tensor that checkpoint()'s function reads has since been written in place");
  }
  const GradMode records(true);
  recomputing_ = true;
  refilled_ = 0;
  call();
  if (refilled_ != nodes_.size()) refuse_other_ops();
}

void Segment::observe(const std::shared_ptr<Node>& node, const std::vector<Tensor>& inputs) {
  if (running == nullptr) return;
  if (!running->recomputing_) running->watch(inputs);
  if (node->saved.empty()) return;
  if (running->recomputing_) return running->refill(*node);
  running->nodes_.push_back(node);
  node->segment = running->shared_from_this();
  node->awaits_saved = true;
  for (Node::Saved& saved : node->saved) saved.tensor = {};
}

void Segment::refill(Node& twin) {
  if (refilled_ == nodes_.size()) refuse_other_ops();
  const std::shared_ptr<Node> node = nodes_[refilled_++].lock();
  if (!node || !node->awaits_saved) return;
  if (node->name != twin.name || node->saved.size() != twin.saved.size() ||
      !std::ranges::equal(node->inputs, twin.inputs, {}, &Node::Edge::shape, &Node::Edge::shape))
    refuse_other_ops();
  // The first run's versions stay, so a parameter that has been written to since is still noticed.
  for (std::size_t i = 0; i < twin.saved.size(); ++i) node->saved[i].tensor = twin.saved[i].tensor;
  node->awaits_saved = false;
}

Tensor checkpoint(Segment::Function f, const std::vector<Tensor>& inputs) {
  // Within another checkpoint, the outer one covers these ops too.
  if (!is_grad_enabled() || running != nullptr) return f(inputs);
  return std::make_shared<Segment>(std::move(f), inputs)->run();
}

}  // namespace fusel
