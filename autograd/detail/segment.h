#pragma once

#include <fusel/autograd/detail/node.h>
#include <fusel/tensor/detail/draws.h>

namespace fusel {

struct Storage;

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
