#include <fusel/autograd/detail/leaf.h>
#include <fusel/autograd/detail/node.h>
#include <fusel/autograd/tape.h>
#include <fusel/tensor/detail/check.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/tensor/detail/map.h>
#include <fusel/tensor/factories.h>

#include <map>
#include <ranges>
#include <set>

namespace fusel {
namespace {

/// What hooks have left for the end of this thread's outermost pass.
thread_local std::vector<std::function<void()>>* postponed = nullptr;

void require_replayable(const Node& node) {
  if (node.saved_freed) {
    fail("backward: an earlier pass freed what {} saved; give that pass retain_graph", node.name);
  }
  for (const auto& [tensor, version] : node.saved) {
    if (!tensor.defined()) continue;
    tensor.data_ptr();  // This throws if a loss has overwritten the tensor.
    if (impl(tensor).storage->version != version) {
      fail("backward: a tensor of shape {} that {} saved has since been written in place",
           tensor.shape(), node.name);
    }
  }
}

Tensor conform(Tensor grad, const Node::Edge& edge) {
  if (grad.dtype() != edge.dtype || grad.device() != edge.device)
    return copy_of(grad, edge.dtype, edge.device);
  return grad.requires_grad() ? grad.detach() : std::move(grad);
}

/// total += grad, in the memory of whichever of the two nobody else holds.
void add_into(Tensor& total, Tensor grad) {
  if (!total.defined()) {
    total = std::move(grad);
    return;
  }
  if (!is_exclusive(total)) std::swap(total, grad);
  const Tensor out = is_exclusive(total) ? total : empty_like(total);
  map_into(out, Fn::add, {total, grad}, {1});
  total = out;
}

/// Names a tensor by its address if it is a leaf, and otherwise by its node and output.
using Key = std::pair<const void*, int>;

Key key(const Node::Edge& edge) {
  return edge.node ? Key{edge.node.get(), edge.output} : Key{&impl(edge.leaf), 0};
}

}  // namespace

/// One backward pass over the nodes of a tape, last first.
class Replay {
 public:
  /// A pass that adds to every leaf.
  explicit Replay(const Tensor& root) : tape_(root) {
    const auto count = [&](const Node::Edge& edge) {
      if (edge.leaf.defined() && !hooks_of(edge.leaf).empty()) ++hooked_[key(edge)].uses;
    };
    count(edge_to(root));
    for (const Node* node : tape_.nodes_) std::ranges::for_each(node->inputs, count);
  }

  /// A pass that collects the gradients of `inputs`. It touches no leaf, and it runs only the nodes
  /// that lead to an input.
  Replay(const Tensor& root, const std::vector<Tensor>& inputs) : tape_(root), collects_(true) {
    for (const Tensor& input : inputs) collected_.insert(key(edge_to(input)));
    // A node comes after those that it depends on, so one sweep finds all that lead to an input.
    for (const Node* node : tape_.nodes_) {
      if (std::ranges::any_of(node->inputs, [&](const Node::Edge& edge) { return wants(edge); }))
        selected_.insert(node);
    }
  }

  /// `upstream` may be undefined if the root has one element.
  void run(const char* op, const Tensor& upstream, bool retain_graph) {
    const Tensor& root = tape_.root_;
    if (!root.requires_grad())
      fail("{}: the tensor has no history: no input requires a gradient, or NoGrad was on", op);
    if (upstream.defined()) {
      require_shape(op, upstream, "grad", root.shape());
    } else if (root.numel() != 1) {
      fail("{}: a tensor of shape {} needs an upstream gradient, or a sum() first", op,
           root.shape());
    }
    for (const Node* node : tape_.nodes_) {
      if (runs(node)) require_replayable(*node);
    }

    const NoGrad no_grad;
    std::vector<std::function<void()>> last;
    if (postponed == nullptr) postponed = &last;
    const std::shared_ptr<void> forget(nullptr, [&last](void*) {
      if (postponed == &last) postponed = nullptr;
    });
    deliver(edge_to(root), upstream.defined() ? upstream : ones_like(root));
    for (Node* const node : std::views::reverse(tape_.nodes_)) {
      if (!runs(node)) continue;
      Grads grads = backward_of(*node, retain_graph);
      for (std::size_t i = 0; i < grads.size(); ++i) {
        const Node::Edge& edge = node->inputs[i];
        if (!wants(edge)) continue;
        if (grads[i].defined() && grads[i].shape() != edge.shape) {
          fail("backward: {} gave a gradient of shape {} for input {}, of shape {}", node->name,
               grads[i].shape(), i, edge.shape);
        }
        deliver(edge, std::move(grads[i]));
      }
    }
    for (const auto& work : last) work();
  }

  /// The gradient that has arrived at a tensor. The pass forgets it, unless it is collected.
  Tensor take(const Key& at) {
    if (collected_.contains(at)) return sums_[at];
    auto found = sums_.extract(at);
    return found ? std::move(found.mapped()) : Tensor{};
  }

  /// Whether this pass has a use for the gradient that goes along `edge`.
  bool wants(const Node::Edge& edge) const {
    return edge.live() && (runs(edge.node.get()) || collected_.contains(key(edge)));
  }

  bool add_in_place(const Node::Edge& edge, const std::function<bool(const Tensor&)>& add) {
    if (!wants(edge) || collected_.contains(key(edge))) return false;
    if (edge.node) {
      const Tensor& sum = sums_[key(edge)];
      return sum.defined() && is_exclusive(sum) && add(sum);
    }
    if (!add_to_grad(edge.leaf, add)) return false;
    if (hooked_.contains(key(edge))) hooked_[key(edge)].added = true;
    return true;
  }

 private:
  bool runs(const Node* node) const { return !collects_ || selected_.contains(node); }

  Grads backward_of(Node& node, bool retain_graph) {
    Grads upstream(node.outputs);
    for (int output = 0; output < node.outputs; ++output) upstream[output] = take({&node, output});
    if (std::ranges::none_of(upstream, &Tensor::defined)) return Grads(node.inputs.size());
    if (const auto recompute = node.recompute) recompute();  // The call clears the node's copy.
    require_replayable(node);  // The op may have saved a gradient that this pass has added to.
    Grads grads = node.backward({node, *this, std::move(upstream), retain_graph});
    if (grads.size() != node.inputs.size()) {
      fail("backward: {} gave {} gradients for {} inputs", node.name, grads.size(),
           node.inputs.size());
    }
    // The saved tensors are freed now, so that one which comes back as a gradient can be adopted.
    if (!retain_graph && !node.saved.empty()) {
      node.saved.clear();
      node.saved_freed = true;
    }
    return grads;
  }

  void deliver(const Node::Edge& edge, Tensor grad) {
    const bool arrived = grad.defined();
    if (arrived) {
      grad = conform(std::move(grad), edge);
      if (edge.node || collects_) {
        add_into(sums_[key(edge)], std::move(grad));
      } else {
        accumulate_grad(edge.leaf, std::move(grad));
      }
    }
    const auto countdown = hooked_.find(key(edge));
    if (countdown == hooked_.end()) return;
    countdown->second.added |= arrived;
    if (--countdown->second.uses > 0 || !countdown->second.added) return;
    for (const auto& [number, hook] : hooks_of(edge.leaf)) hook(edge.leaf);
  }

  Tape tape_;
  std::map<Key, Tensor> sums_;  // of the gradients that have arrived so far
  bool collects_ = false;
  std::set<Key> collected_;
  std::set<const Node*> selected_;

  /// For each leaf with a hook: how many of its uses are still to come, and whether any has added.
  struct Countdown {
    int uses = 0;
    bool added = false;
  };
  std::map<Key, Countdown> hooked_;
};

void after_backward(std::function<void()> work) { postponed->push_back(std::move(work)); }

bool Backward::add_in_place(std::size_t i, const std::function<bool(const Tensor&)>& add) const {
  return i < node_.inputs.size() && replay_.add_in_place(node_.inputs[i], add);
}

bool Backward::needs_grad(std::size_t i) const {
  return i < node_.inputs.size() && replay_.wants(node_.inputs[i]);
}

void Tensor::backward(const Tensor& grad, BackwardOptions options) const {
  Replay(*this).run("backward", grad, options.retain_graph);
}

std::vector<Tensor> grad(const Tensor& output, const std::vector<Tensor>& inputs,
                         const GradOptions& options) {
  require_defined("grad", output, "the output");
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].defined() || !inputs[i].requires_grad())
      fail("grad: input {} does not require a gradient", i);
  }
  Replay replay(output, inputs);
  replay.run("grad", options.grad_output, options.retain_graph);
  std::vector<Tensor> grads;
  for (const Tensor& input : inputs) {
    grads.push_back(replay.take(key(edge_to(input))));
    if (grads.back().defined() || options.allow_unused) continue;
    fail("grad: the output does not depend on input {}; set allow_unused if that is meant",
         grads.size() - 1);
  }
  return grads;
}

}  // namespace fusel
