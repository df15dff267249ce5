#include <fusel/autograd/detail/node.h>
#include <fusel/tensor/detail/check.h>
#include <fusel/tensor/detail/impl.h>

namespace fusel {
namespace {

std::atomic<std::uint64_t> next_sequence = 0;

/// The node of an op, or null if no input needs a gradient.
std::shared_ptr<Node> make_node(std::string_view name, const Recording& recording,
                                std::function<Grads(const Backward&)>&& backward) {
  if (std::ranges::none_of(recording.inputs, needs_grad)) {
    report_to_checkpoint(nullptr, recording.inputs);
    return nullptr;
  }
  auto node = std::make_shared<Node>();
  node->name = name;
  node->sequence = next_sequence++;
  node->backward = std::move(backward);
  node->inputs.reserve(recording.inputs.size());
  for (const Tensor& input : recording.inputs)
    node->inputs.push_back(needs_grad(input) ? edge_to(input) : Node::Edge{});
  node->saved.reserve(recording.saved.size());
  for (const Tensor& x : recording.saved) {
    node->saved.push_back(x.defined() ? Node::Saved{x.detach(), impl(x).storage->version}
                                      : Node::Saved{});
  }
  report_to_checkpoint(node, recording.inputs);
  return node;
}

Tensor with_history(const Tensor& output, std::shared_ptr<Node> node, int number) {
  require_defined("record", output, "the output");
  if (!node || !is_floating(output.dtype()))
    return impl(output).requires_grad ? output.detach() : output;
  Tensor result = output.detach();
  impl(result).requires_grad = true;
  impl(result).output = number;
  impl(result).node = std::move(node);
  return result;
}

}  // namespace

Node::Edge edge_to(const Tensor& x) {
  const TensorImpl& self = impl(x);
  return {self.node, self.output, self.node ? Tensor{} : x, x.shape(), x.dtype(), x.device()};
}

bool is_grad_enabled() { return grad_mode(); }
GradMode::GradMode(bool enabled) : previous_(std::exchange(grad_mode(), enabled)) {}
GradMode::~GradMode() { grad_mode() = previous_; }

// Only the outermost destructor lets go of nodes, so that a long chain does not overflow the stack.
Node::~Node() {
  thread_local std::vector<std::shared_ptr<Node>>* doomed = nullptr;
  std::vector<std::shared_ptr<Node>> own;
  if (doomed == nullptr) doomed = &own;
  backward = nullptr;  // The captures of these two may hold history too.
  recompute = nullptr;
  for (Edge& edge : inputs) {
    if (edge.node) doomed->push_back(std::move(edge.node));
  }
  if (doomed != &own) return;
  while (!own.empty()) {
    const std::shared_ptr<Node> last = std::move(own.back());
    own.pop_back();
  }
  doomed = nullptr;
}

const Tensor& Backward::saved(std::size_t i) const {
  if (i >= node_.saved.size()) {
    fail("{}: backward asked for saved tensor {} of {}", node_.name, i, node_.saved.size());
  }
  return node_.saved[i].tensor;
}

const Tensor& Backward::grad(std::size_t i) const {
  if (i >= grads_.size())
    fail("{}: backward asked for the gradient of output {} of {}", node_.name, i, grads_.size());
  return grads_[i];
}

bool needs_grad(const Tensor& input) {
  return grad_mode() && input.defined() && impl(input).requires_grad;
}

Tensor record(std::string_view name, const Tensor& output, const Recording& recording,
              std::function<Grads(const Backward&)> backward) {
  return with_history(output, make_node(name, recording, std::move(backward)), 0);
}

std::vector<Tensor> record(std::string_view name, std::vector<Tensor> outputs,
                           const Recording& recording,
                           std::function<Grads(const Backward&)> backward) {
  const std::shared_ptr<Node> node = make_node(name, recording, std::move(backward));
  if (node) node->outputs = static_cast<int>(outputs.size());
  for (int i = 0; Tensor & output : outputs) output = with_history(output, node, i++);
  return outputs;
}

bool Tensor::requires_grad() const { return impl(*this).requires_grad; }
bool Tensor::is_leaf() const { return impl(*this).node == nullptr; }

Tensor Tensor::requires_grad_(bool required) const {
  if (required) require_floating("requires_grad_", *this, "the tensor");
  if (!required && !is_leaf()) fail("requires_grad_: only a leaf can be frozen; use detach()");
  impl(*this).requires_grad = required;
  return *this;
}

}  // namespace fusel
