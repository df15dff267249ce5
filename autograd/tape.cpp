#include <fusel/autograd/detail/node.h>
#include <fusel/autograd/tape.h>
#include <fusel/tensor/detail/check.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/tensor/detail/map.h>
#include <fusel/tensor/factories.h>

#include <ostream>
#include <ranges>
#include <unordered_map>
#include <unordered_set>

namespace fusel {
namespace {

void require_replayable(const Node& node) {
  if (node.saved_freed) {
    fail("backward: an earlier pass freed what {} saved; give that pass retain_graph", node.name);
  }
  for (const auto& [tensor, version] : node.saved) {
    if (!tensor.defined()) continue;
    tensor.data_ptr();  // throws if a loss has overwritten it
    if (impl(tensor).storage->version != version) {
      fail("backward: a tensor of shape {} that {} saved has since been written in place",
           tensor.shape(), node.name);
    }
  }
}

Tensor conform(Tensor grad, DType dtype, Device device) {
  if (grad.dtype() != dtype || grad.device() != device) return copy_of(grad, dtype, device);
  return grad.requires_grad() ? grad.detach() : std::move(grad);
}

Tensor seed(const Tensor& root, const Tensor& grad) {
  if (grad.defined()) {
    require_shape("backward", grad, "grad", root.shape());
    return conform(grad, root.dtype(), root.device());
  }
  if (root.numel() != 1) {
    fail("backward: a tensor of shape {} needs an upstream gradient, or a sum() first",
         root.shape());
  }
  return ones_like(root);
}

void add_to_leaf(const Tensor& leaf, Tensor grad) {
  Tensor& total = impl(leaf).grad;
  if (total.defined()) {
    total.add_(grad);
  } else {
    total = is_exclusive(grad) ? std::move(grad) : copy_of(grad);
  }
}

void add_to_pending(Tensor& total, Tensor grad) {
  if (!total.defined()) {
    total = std::move(grad);
    return;
  }
  if (!is_exclusive(total)) std::swap(total, grad);
  const Tensor out = is_exclusive(total) ? total : empty_like(total);
  map_into(out, Fn::add, {total, grad}, {1});
  total = out;
}

/// The bytes of the storages that `node` saved and that are not yet in `seen`.
std::size_t newly_saved(const Node& node, std::unordered_set<const Storage*>& seen) {
  std::size_t bytes = 0;
  for (const Node::Saved& saved : node.saved) {
    if (!saved.tensor.defined()) continue;
    const Storage& storage = *impl(saved.tensor).storage;
    if (seen.insert(&storage).second) bytes += storage.bytes;
  }
  return bytes;
}

}  // namespace

Tape::Tape(const Tensor& root) : root_(root) {
  require_defined("Tape", root, "the root");
  if (root.is_leaf()) return;
  nodes_ = {impl(root).node.get()};
  std::unordered_set<const Node*> seen;
  for (std::size_t i = 0; i < nodes_.size(); ++i) {
    for (const Node::Edge& edge : nodes_[i]->inputs) {
      if (edge.node && seen.insert(edge.node.get()).second) nodes_.push_back(edge.node.get());
    }
  }
  std::ranges::sort(nodes_, {}, &Node::sequence);
}

std::size_t Tape::saved_bytes() const {
  std::unordered_set<const Storage*> seen;
  std::size_t bytes = 0;
  for (const Node* node : nodes_) bytes += newly_saved(*node, seen);
  return bytes;
}

void Tape::replay(const Tensor& grad, BackwardOptions options) const {
  if (!root_.requires_grad()) {
    fail("backward: the tensor has no history: no input requires a gradient, or NoGrad was on");
  }
  for (const Node* node : nodes_) require_replayable(*node);
  const NoGrad no_grad;
  if (nodes_.empty()) return add_to_leaf(root_, seed(root_, grad));

  std::unordered_map<const Node*, Tensor> pending{{nodes_.back(), seed(root_, grad)}};
  for (Node* const at : std::views::reverse(nodes_)) {
    Node& node = *at;
    auto upstream = pending.extract(&node);
    if (upstream.empty()) continue;
    require_replayable(node);  // an op may have saved a gradient that this pass has added to

    Grads grads = node.backward({node, std::move(upstream.mapped()), options.retain_graph});
    if (grads.size() != node.inputs.size()) {
      fail("backward: {} gave {} gradients for {} inputs", node.name, grads.size(),
           node.inputs.size());
    }
    // Freed first, so that a saved buffer which comes back as a gradient can be adopted.
    if (!options.retain_graph && !node.saved.empty()) {
      node.saved.clear();
      node.saved_freed = true;
    }
    for (std::size_t i = 0; i < grads.size(); ++i) {
      const Node::Edge& edge = node.inputs[i];
      if (!edge.live() || !grads[i].defined()) continue;
      if (grads[i].shape() != edge.shape) {
        fail("backward: {} gave a gradient of shape {} for input {}, of shape {}", node.name,
             grads[i].shape(), i, edge.shape);
      }
      Tensor input_grad = conform(std::move(grads[i]), edge.dtype, edge.device);
      edge.node ? add_to_pending(pending[edge.node.get()], std::move(input_grad))
                : add_to_leaf(edge.leaf, std::move(input_grad));
    }
  }
}

void Tensor::backward(const Tensor& grad, BackwardOptions options) const {
  Tape(*this).replay(grad, options);
}

std::string to_string(const Tape& tape) {
  std::string text =
      fmt::format("tape of {} ops, {} saved", tape.size(), format_bytes(tape.saved_bytes()));
  std::unordered_set<const Storage*> seen;
  for (const Node* node : tape.nodes_) {
    text += fmt::format("\n  {:<16}{:>10}", node->name, format_bytes(newly_saved(*node, seen)));
  }
  return text;
}

std::ostream& operator<<(std::ostream& out, const Tape& tape) { return out << to_string(tape); }

}  // namespace fusel
