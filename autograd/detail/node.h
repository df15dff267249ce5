#pragma once

#include <fusel/autograd/record.h>

#include <string>

namespace fusel {

/// One recorded op. Its output owns it, and it owns the nodes of its inputs.
struct Node {
  /// Where an input's gradient goes: to the node that made it, to a leaf, or nowhere.
  struct Edge {
    std::shared_ptr<Node> node{};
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
  std::uint64_t sequence = 0;
  std::vector<Edge> inputs;
  std::vector<Saved> saved;
  bool saved_freed = false;
  std::function<Grads(const Backward&)> backward;

  ~Node();
};

}  // namespace fusel
