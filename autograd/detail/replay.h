#pragma once

#include <fusel/autograd/detail/node.h>

#include <map>
#include <span>
#include <unordered_map>
#include <unordered_set>

namespace fusel {

/// One backward pass over the nodes of a tape, last first.
class Replay {
 public:
  /// A pass that adds to every leaf.
  explicit Replay(std::span<Node* const> nodes);
  /// A pass that collects the gradients of `inputs`. It touches no leaf, and it runs only the nodes
  /// that lead to an input.
  Replay(std::span<Node* const> nodes, const std::vector<Tensor>& inputs);

  /// `upstream` may be undefined if the root has one element.
  void run(const char* op, const Tensor& root, const Tensor& upstream, bool retain_graph);

  /// After run(), the gradient of one of the inputs. It is undefined if none arrived.
  Tensor collected(const Tensor& input) const;

  /// Whether this pass has a use for the gradient that goes along `edge`.
  bool wants(const Node::Edge& edge) const;
  bool add_in_place(const Node::Edge& edge, const std::function<bool(const Tensor&)>& add);

 private:
  /// Names a tensor by its address if it is a leaf, and otherwise by its node and output.
  using Key = std::pair<const void*, int>;
  static Key key(const Node::Edge& edge);

  bool runs(const Node* node) const { return !collects_ || selected_.contains(node); }
  Grads backward_of(Node& node, bool retain_graph);
  void deliver(const Node::Edge& edge, Tensor grad);

  std::span<Node* const> nodes_;
  std::unordered_map<const Node*, Grads> pending_;  // These are the sums so far, by output.
  bool collects_ = false;
  std::map<Key, Tensor> collected_;
  std::unordered_set<const Node*> selected_;

  /// For each leaf with a hook: how many of its uses are still to come, and whether any has added.
  struct Countdown {
    int uses = 0;
    bool added = false;
  };
  std::unordered_map<const void*, Countdown> hooked_;
};

}  // namespace fusel
