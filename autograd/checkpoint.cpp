#include <fusel/autograd/checkpoint.h>
#include <fusel/autograd/detail/node.h>
#include <fusel/tensor/detail/draws.h>
#include <fusel/tensor/detail/fail.h>
#include <fusel/tensor/detail/impl.h>

namespace fusel {
namespace {

/// The ops that one checkpoint() covers. They stay on the tape as they are, so grad() and hooks
/// need know nothing of it. Only their saved tensors are dropped, and a second run puts those back.
class Segment : public std::enable_shared_from_this<Segment> {
 public:
  using Function = std::function<Tensor(const std::vector<Tensor>&)>;
  static inline thread_local Segment* running = nullptr;

  Segment(Function function, std::vector<Tensor> inputs)
      : function_(std::move(function)), inputs_(std::move(inputs)) {}

  Tensor run() {
    watch(inputs_);
    Tensor result = call();
    for (auto& [weak, version] : watched_) {
      if (const auto storage = weak.lock()) version = storage->version;
    }
    return result;
  }

  void observe(const std::shared_ptr<Node>& node, const std::vector<Tensor>& inputs) {
    if (!recomputing_) watch(inputs);
    if (!node || node->saved.empty()) return;
    if (recomputing_) return refill(*node);
    nodes_.push_back(node);
    node->recompute = [self = shared_from_this()] { self->recompute(); };
    for (Node::Saved& saved : node->saved) saved.tensor = {};
  }

 private:
  [[noreturn]] static void refuse_other_ops() {
    fail("checkpoint: the function ran other ops in backward than it did at first");
  }

  void watch(const std::vector<Tensor>& tensors) {
    for (const Tensor& x : tensors) {
      if (x.defined()) watched_.emplace_back(impl(x).storage, 0);
    }
  }

  Tensor call() {
    const std::shared_ptr<void> restore(
        nullptr, [outer = std::exchange(running, this)](void*) { running = outer; });
    Tensor result;
    draws_.run([&] { result = function_(inputs_); });
    return result;
  }

  void recompute() {
    for (const auto& [weak, version] : watched_) {
      if (const auto storage = weak.lock(); storage && storage->version != version)
        fail(
            "backward: a tensor that checkpoint()'s function reads has since been written in "
            "place");
    }
    const GradMode records(true);
    recomputing_ = true;
    refilled_ = 0;
    call();
    if (refilled_ != nodes_.size()) refuse_other_ops();
  }

  void refill(const Node& twin) {
    if (refilled_ == nodes_.size()) refuse_other_ops();
    const std::shared_ptr<Node> node = nodes_[refilled_++].lock();
    if (!node || !node->recompute) return;
    if (node->name != twin.name || node->saved.size() != twin.saved.size() ||
        !std::ranges::equal(node->inputs, twin.inputs, {}, &Node::Edge::shape, &Node::Edge::shape))
      refuse_other_ops();
    // The first run's versions stay, so a parameter that has been written to since is still
    // noticed.
    for (std::size_t i = 0; i < twin.saved.size(); ++i)
      node->saved[i].tensor = twin.saved[i].tensor;
    node->recompute = nullptr;
  }

  Function function_;
  std::vector<Tensor> inputs_;
  Draws draws_;
  /// All memory that the ops read, with its version at the end of the first run.
  std::vector<std::pair<std::weak_ptr<const Storage>, std::uint64_t>> watched_;
  std::vector<std::weak_ptr<Node>> nodes_;
  bool recomputing_ = false;
  std::size_t refilled_ = 0;
};

}  // namespace

void report_to_checkpoint(const std::shared_ptr<Node>& node, const std::vector<Tensor>& inputs) {
  if (Segment::running != nullptr) Segment::running->observe(node, inputs);
}

Tensor checkpoint(Segment::Function f, const std::vector<Tensor>& inputs) {
  // Within another checkpoint, the outer one covers these ops too.
  if (!is_grad_enabled() || Segment::running != nullptr) return f(inputs);
  return std::make_shared<Segment>(std::move(f), inputs)->run();
}

}  // namespace fusel
