#include <fusel/autograd/detail/node.h>
#include <fusel/autograd/tape.h>
#include <fusel/tensor/detail/check.h>
#include <fusel/tensor/detail/impl.h>

#include <algorithm>
#include <ostream>
#include <unordered_set>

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
