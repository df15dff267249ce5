#include <fusel/autograd/detail/leaf.h>
#include <fusel/autograd/detail/replay.h>
#include <fusel/tensor/detail/check.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/tensor/detail/map.h>
#include <fusel/tensor/factories.h>

#include <ranges>

namespace fusel {
namespace {

/// What hooks have left for the end of this thread's outermost pass.
thread_local std::vector<std::function<void()>>* postponed = nullptr;

void require_replayable(const Node& node) {
  if (node.saved_freed) {
    fail("backward: an earlier pass freed what {} saved; give that pass retain_graph", node.name);
  }
  for (const auto& [tensor, version] : node.saved) {
    if (!tensor.defined()) continue;
    tensor.data_ptr();  // This throws if a loss has overwritten the tensor.
    if (impl(tensor).storage->version != version) {
      fail("backward: a tensor of shape {} that {} saved has since been written in place",
           tensor.shape(), node.name);
    }
  }
}

Tensor conform(Tensor grad, const Node::Edge& edge) {
  if (grad.dtype() != edge.dtype || grad.device() != edge.device)
    return copy_of(grad, edge.dtype, edge.device);
  return grad.requires_grad() ? grad.detach() : std::move(grad);
}

/// total += grad, in the memory of whichever of the two nobody else holds.
void add_into(Tensor& total, Tensor grad) {
  if (!total.defined()) {
    total = std::move(grad);
    return;
  }
  if (!is_exclusive(total)) std::swap(total, grad);
  const Tensor out = is_exclusive(total) ? total : empty_like(total);
  map_into(out, Fn::add, {total, grad}, {1});
  total = out;
}

}  // namespace

void after_backward(std::function<void()> work) { postponed->push_back(std::move(work)); }

Replay::Key Replay::key(const Node::Edge& edge) {
  return edge.node ? Key{edge.node.get(), edge.output} : Key{&impl(edge.leaf), 0};
}

Replay::Replay(std::span<Node* const> nodes) : nodes_(nodes) {
  for (const Node* node : nodes) {
    for (const Node::Edge& edge : node->inputs) {
      if (edge.leaf.defined() && has_hooks(edge.leaf)) ++hooked_[&impl(edge.leaf)].uses;
    }
  }
}

Replay::Replay(std::span<Node* const> nodes, const std::vector<Tensor>& inputs)
    : nodes_(nodes), collects_(true) {
  for (const Tensor& input : inputs) collected_[key(edge_to(input))] = {};
  // A node comes after those that it depends on, so one sweep finds all that lead to an input.
  for (const Node* node : nodes) {
    if (std::ranges::any_of(node->inputs, [&](const Node::Edge& edge) { return wants(edge); }))
      selected_.insert(node);
  }
}

bool Replay::wants(const Node::Edge& edge) const {
  return edge.live() && (runs(edge.node.get()) || collected_.contains(key(edge)));
}

Tensor Replay::collected(const Tensor& input) const { return collected_.at(key(edge_to(input))); }

void Replay::run(const char* op, const Tensor& root, const Tensor& upstream, bool retain_graph) {
  if (!root.requires_grad()) {
    fail("{}: the tensor has no history: no input requires a gradient, or NoGrad was on", op);
  }
  if (upstream.defined()) {
    require_shape(op, upstream, "grad", root.shape());
  } else if (root.numel() != 1) {
    fail("{}: a tensor of shape {} needs an upstream gradient, or a sum() first", op, root.shape());
  }
  for (const Node* node : nodes_) {
    if (runs(node)) require_replayable(*node);
  }

  const NoGrad no_grad;
  std::vector<std::function<void()>> last;
  if (postponed == nullptr) postponed = &last;
  const std::shared_ptr<void> forget(nullptr, [&last](void*) {
    if (postponed == &last) postponed = nullptr;
  });
  if (!collects_ && root.is_leaf() && has_hooks(root)) hooked_[&impl(root)].uses = 1;
  deliver(edge_to(root), upstream.defined() ? upstream : ones_like(root));
  for (Node* const node : std::views::reverse(nodes_)) {
    if (!runs(node)) continue;
    Grads grads = backward_of(*node, retain_graph);
    for (std::size_t i = 0; i < grads.size(); ++i) {
      const Node::Edge& edge = node->inputs[i];
      if (!wants(edge)) continue;
      if (grads[i].defined() && grads[i].shape() != edge.shape) {
        fail("backward: {} gave a gradient of shape {} for input {}, of shape {}", node->name,
             grads[i].shape(), i, edge.shape);
      }
      deliver(edge, std::move(grads[i]));
    }
  }
  for (const auto& work : last) work();
}

Grads Replay::backward_of(Node& node, bool retain_graph) {
  auto upstream = pending_.extract(&node);
  if (upstream.empty()) return Grads(node.inputs.size());
  if (node.segment && node.awaits_saved) node.segment->recompute();
  require_replayable(node);  // The op may have saved a gradient that this pass has added to.
  Grads grads = node.backward({node, *this, std::move(upstream.mapped()), retain_graph});
  if (grads.size() != node.inputs.size()) {
    fail("backward: {} gave {} gradients for {} inputs", node.name, grads.size(),
         node.inputs.size());
  }
  // The saved tensors are freed now, so that one which comes back as a gradient can be adopted.
  if (!retain_graph && !node.saved.empty()) {
    node.saved.clear();
    node.saved_freed = true;
  }
  // The segment's inputs go with the last of its ops.
  if (!retain_graph) node.segment.reset();
  return grads;
}

void Replay::deliver(const Node::Edge& edge, Tensor grad) {
  const bool arrived = grad.defined();
  if (arrived) {
    grad = conform(std::move(grad), edge);
    if (collected_.contains(key(edge))) add_into(collected_.at(key(edge)), grad);
    if (edge.node && runs(edge.node.get())) {
      Grads& sums = pending_.try_emplace(edge.node.get(), edge.node->outputs).first->second;
      add_into(sums[edge.output], std::move(grad));
    } else if (!collects_) {
      accumulate_grad(edge.leaf, std::move(grad));
    }
  }
  const auto countdown = edge.node ? hooked_.end() : hooked_.find(&impl(edge.leaf));
  if (countdown == hooked_.end()) return;
  countdown->second.added |= arrived;
  if (--countdown->second.uses == 0 && countdown->second.added) run_hooks(edge.leaf);
}

bool Replay::add_in_place(const Node::Edge& edge, const std::function<bool(const Tensor&)>& add) {
  if (!wants(edge) || collected_.contains(key(edge))) return false;
  if (edge.node) {
    const auto sums = pending_.find(edge.node.get());
    if (sums == pending_.end()) return false;
    const Tensor& sum = sums->second[edge.output];
    return sum.defined() && is_exclusive(sum) && add(sum);
  }
  if (!add_to_grad(edge.leaf, add)) return false;
  if (const auto countdown = hooked_.find(&impl(edge.leaf)); countdown != hooked_.end())
    countdown->second.added = true;
  return true;
}

bool Backward::add_in_place(std::size_t i, const std::function<bool(const Tensor&)>& add) const {
  return i < node_.inputs.size() && replay_.add_in_place(node_.inputs[i], add);
}

bool Backward::needs_grad(std::size_t i) const {
  return i < node_.inputs.size() && replay_.wants(node_.inputs[i]);
}

}  // namespace fusel
