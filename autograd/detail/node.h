#pragma once
// The recorded history of a tensor.

#include <fusel/autograd/record.h>

#include <string>

namespace fusel {

/// One recorded op. Its outputs own it, and it owns the nodes of its inputs.
struct Node {
  /// An input's gradient goes to the node that made the input, to a leaf, or nowhere.
  struct Edge {
    std::shared_ptr<Node> node{};
    int output = 0;  // Which of that node's outputs the input is.
    Tensor leaf{};
    Shape shape{};
    DType dtype{};
    Device device{};

    bool live() const { return node || leaf.defined(); }
  };

  struct Saved {
    Tensor tensor;
    std::uint64_t version;
  };

  std::string name;
  std::uint64_t sequence = 0;  // Nodes are replayed in falling order of this number.
  int outputs = 1;
  std::vector<Edge> inputs;
  std::vector<Saved> saved;
  bool saved_freed = false;
  /// Inside a checkpoint, `saved` holds only the versions until this has put the tensors back.
  std::function<void()> recompute;
  std::function<Grads(const Backward&)> backward;

  ~Node();
};

/// Where the gradient of `x` goes.
Node::Edge edge_to(const Tensor& x);

/// record() reports each op here, for the checkpoint that is running on this thread, if any. An op
/// without a gradient has no node, but backward will read its inputs again all the same.
void report_to_checkpoint(const std::shared_ptr<Node>& node, const std::vector<Tensor>& inputs);

}  // namespace fusel
