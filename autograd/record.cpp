#include <fusel/autograd/detail/node.h>
#include <fusel/tensor/detail/check.h>
#include <fusel/tensor/detail/impl.h>

namespace fusel {
namespace {

std::atomic<std::uint64_t> next_sequence = 0;

Node::Edge edge_to(const Tensor& input) {
  if (!needs_grad(input)) return {};
  const auto& node = impl(input).node;
  return {node, node ? Tensor{} : input, input.shape(), input.dtype(), input.device()};
}

}  // namespace

bool is_grad_enabled() { return grad_mode(); }
GradMode::GradMode(bool enabled) : previous_(std::exchange(grad_mode(), enabled)) {}
GradMode::~GradMode() { grad_mode() = previous_; }

// Only the outermost destructor lets go of nodes, so a long chain does not overflow the stack.
Node::~Node() {
  thread_local std::vector<std::shared_ptr<Node>>* doomed = nullptr;
  std::vector<std::shared_ptr<Node>> own;
  if (doomed == nullptr) doomed = &own;
  backward = nullptr;  // its captures may hold history too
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

bool Backward::needs_grad(std::size_t i) const {
  return i < node_.inputs.size() && node_.inputs[i].live();
}

bool needs_grad(const Tensor& input) {
  return grad_mode() && input.defined() && impl(input).requires_grad;
}

Tensor record(std::string_view name, const Tensor& output, Recording recording,
              std::function<Grads(const Backward&)> backward) {
  require_defined("record", output, "the output");
  if (!is_floating(output.dtype()) || std::ranges::none_of(recording.inputs, needs_grad)) {
    return impl(output).requires_grad ? output.detach() : output;
  }
  auto node = std::make_shared<Node>();
  node->name = name;
  node->sequence = next_sequence++;
  node->backward = std::move(backward);
  node->inputs.reserve(recording.inputs.size());
  for (const Tensor& input : recording.inputs) node->inputs.push_back(edge_to(input));
  node->saved.reserve(recording.saved.size());
  for (const Tensor& x : recording.saved) {
    node->saved.push_back(x.defined() ? Node::Saved{x.detach(), impl(x).storage->version}
                                      : Node::Saved{});
  }
  Tensor result = output.detach();
  impl(result).requires_grad = true;
  impl(result).node = std::move(node);
  return result;
}

bool Tensor::requires_grad() const { return impl(*this).requires_grad; }
bool Tensor::is_leaf() const { return impl(*this).node == nullptr; }
Tensor Tensor::grad() const { return impl(*this).grad; }

Tensor Tensor::requires_grad_(bool required) const {
  if (required) require_floating("requires_grad_", *this, "the tensor");
  if (!required && !is_leaf()) fail("requires_grad_: only a leaf can be frozen; use detach()");
  impl(*this).requires_grad = required;
  return *this;
}

void Tensor::set_grad(const Tensor& grad) const {
  if (grad.defined()) {
    require_alike("set_grad", *this, "the tensor", grad, "grad");
    require_shape("set_grad", grad, "grad", shape());
  }
  impl(*this).grad = grad.defined() ? packed(grad).detach() : grad;
}

}  // namespace fusel
