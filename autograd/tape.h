#pragma once

#include <fusel/autograd/record.h>

namespace fusel {

/// The ops behind a tensor, in the order in which they ran. Tensor::backward() makes one and
/// replays it; make one yourself to see what a step holds on to.
class Tape {
 public:
  explicit Tape(const Tensor& root);

  std::size_t size() const { return nodes_.size(); }
  /// The memory that the ops keep alive for their backward functions.
  std::size_t saved_bytes() const;

  /// Runs the ops' backward functions, last first. If a saved tensor was freed or written to, it
  /// throws before any gradient has changed.
  void replay(const Tensor& grad = {}, BackwardOptions options = {}) const;

  /// One line an op, with its saved bytes.
  friend std::string to_string(const Tape& tape);

 private:
  Tensor root_;
  std::vector<Node*> nodes_;
};

std::string to_string(const Tape& tape);
std::ostream& operator<<(std::ostream& out, const Tape& tape);

}  // namespace fusel
