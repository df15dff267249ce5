#pragma once

#include <fusel/autograd/record.h>

namespace fusel {

struct GradOptions {
  /// The upstream gradient, of the output's shape. It may be left out if that has one element.
  Tensor grad_output{};
  bool retain_graph = false;
  /// An input that the output does not depend on gets an undefined gradient, and not an error.
  bool allow_unused = false;
};

/// The gradients of `output` by `inputs`, which need not be leaves. No leaf's grad() changes, no
/// hook runs, and ops that lead to none of the inputs are skipped.
std::vector<Tensor> grad(const Tensor& output, const std::vector<Tensor>& inputs,
                         const GradOptions& options = {});

/// The ops behind a tensor, in the order in which they ran. Tensor::backward() makes one and
/// replays it; make one yourself to see what a step holds on to.
class Tape {
 public:
  explicit Tape(const Tensor& root);

  std::size_t size() const { return nodes_.size(); }
  /// The memory that the ops keep alive for their backward functions.
  std::size_t saved_bytes() const;

  /// One line an op, with its saved bytes.
  friend std::string to_string(const Tape& tape);

 private:
  friend class Replay;

  Tensor root_;
  std::vector<Node*> nodes_;
};

std::string to_string(const Tape& tape);
std::ostream& operator<<(std::ostream& out, const Tape& tape);

}  // namespace fusel
