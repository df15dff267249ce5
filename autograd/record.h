#pragma once
// How an op becomes differentiable. The library's ops and yours use the same call:
//
//   Tensor square(const Tensor& x) {
//     const Tensor y = x.detach() * x.detach();
//     return record("square", y, {.inputs = {x}, .saved = {x}}, [](const Backward& pass) {
//       return Grads{2 * pass.saved(0) * pass.grad()};
//     });
//   }

#include <fusel/autograd/grad_mode.h>
#include <fusel/tensor/tensor.h>

#include <functional>
#include <string_view>

namespace fusel {

struct Node;
class Replay;

/// One gradient for each input, of that input's shape; it is converted to the input's dtype and
/// device. An undefined one counts as zero.
using Grads = std::vector<Tensor>;

/// What an op's backward function is given. It runs under NoGrad.
class Backward {
 public:
  /// The gradient of the op's output. Others may hold it too, so do not write to it.
  const Tensor& grad() const { return grad(0); }
  /// The gradient of one of several outputs. It is undefined if nothing has used that output.
  const Tensor& grad(std::size_t i) const;
  const Tensor& saved(std::size_t i) const;
  bool needs_grad(std::size_t i) const;
  /// Whether the op may be replayed again. If not, it may overwrite buffers that only it holds.
  bool retained() const { return retained_; }

  /// Saves a pass over memory. If input i has a contiguous gradient already that nobody else holds,
  /// this calls add(sum), which adds the op's part to it, or declines by returning false. The sum
  /// has the input's dtype or a wider one. If it has added, return no gradient for that input.
  bool add_in_place(std::size_t i, const std::function<bool(const Tensor& sum)>& add) const;

 private:
  friend class Replay;
  Backward(const Node& node, Replay& replay, Grads grads, bool retained)
      : node_(node), replay_(replay), grads_(std::move(grads)), retained_(retained) {}

  const Node& node_;
  Replay& replay_;
  Grads grads_;
  bool retained_;
};

/// Either list may hold undefined tensors, for optional arguments.
struct Recording {
  std::vector<Tensor> inputs{};
  /// Held without their history until the op has been replayed. Save tensors here and not in the
  /// function's captures, so that they are freed early and checked for writes.
  std::vector<Tensor> saved{};
};

/// Whether record() would follow `input`: grad mode is on, and it requires a gradient.
bool needs_grad(const Tensor& input);

/// Returns `output` with this op as its history, or with none if no input needs a gradient.
Tensor record(std::string_view name, const Tensor& output, const Recording& recording,
              std::function<Grads(const Backward&)> backward);

/// The same for an op with several outputs. `backward` runs once, with all their gradients.
std::vector<Tensor> record(std::string_view name, std::vector<Tensor> outputs,
                           const Recording& recording,
                           std::function<Grads(const Backward&)> backward);

}  // namespace fusel
