#include <fusel/autograd/detail/replay.h>
#include <fusel/autograd/tape.h>
#include <fusel/tensor/detail/check.h>
#include <fusel/tensor/detail/impl.h>

#include <algorithm>
#include <ostream>

namespace fusel {
namespace {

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
  Replay(nodes_).run("backward", root_, grad, options.retain_graph);
}

std::vector<Tensor> grad(const Tensor& output, const std::vector<Tensor>& inputs,
                         const GradOptions& options) {
  require_defined("grad", output, "the output");
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].defined() || !inputs[i].requires_grad())
      fail("grad: input {} does not require a gradient", i);
  }
  const Tape tape(output);
  Replay replay(tape.nodes_, inputs);
  replay.run("grad", output, options.grad_output, options.retain_graph);
  std::vector<Tensor> grads;
  for (const Tensor& input : inputs) {
    if (grads.emplace_back(replay.collected(input)).defined() || options.allow_unused) continue;
    fail("grad: the output does not depend on input {}; set allow_unused if that is meant",
         grads.size() - 1);
  }
  return grads;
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
