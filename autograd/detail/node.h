#pragma once
// The recorded history of a tensor.

#include <fusel/autograd/record.h>
#include <fusel/tensor/detail/draws.h>

#include <string>

namespace fusel {

class Segment;
struct Storage;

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
  std::shared_ptr<Segment> segment;  // The op ran inside this checkpoint.
  bool awaits_saved = false;         // Until that runs again, `saved` holds only the versions.
  std::function<Grads(const Backward&)> backward;

  ~Node();
};

/// Where the gradient of `x` goes.
Node::Edge edge_to(const Tensor& x);

/// The ops that one checkpoint() covers. They stay on the tape as they are, so grad() and hooks
/// need know nothing of it. Only their saved tensors are dropped, and a second run puts those back.
class Segment : public std::enable_shared_from_this<Segment> {
 public:
  using Function = std::function<Tensor(const std::vector<Tensor>&)>;

  Segment(Function function, std::vector<Tensor> inputs)
      : function_(std::move(function)), inputs_(std::move(inputs)) {}

  Tensor run();
  void recompute();

  /// record() reports each new node here, for the segment that is running on this thread, if any.
  static void observe(const std::shared_ptr<Node>& node, const std::vector<Tensor>& inputs);

 private:
  void watch(const std::vector<Tensor>& tensors);
  Tensor call();
  void refill(Node& twin);

  Function function_;
  std::vector<Tensor> inputs_;
  Draws draws_;
  /// All memory that the ops read, with its version at the end of the first run.
  std::vector<std::pair<std::weak_ptr<const Storage>, std::uint64_t>> watched_;
  std::vector<std::weak_ptr<Node>> nodes_;
  bool recomputing_ = false;
  std::size_t refilled_ = 0;
};

}  // namespace fusel
