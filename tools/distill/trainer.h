#pragma once

#include "checkpoint.h"

namespace distill {

/// The student, its optimizer, and the arithmetic of a step.
class Trainer {
 public:
  /// A run that began with checkpoint version 1 goes on as it began: it decays norms and biases,
  /// accumulates in the weights' dtype, and gives the padding token's embedding a gradient.
  Trainer(const Settings& settings, const nn::Decoder& student, const nn::Decoder* teacher,
          int began_with);

  struct Result {
    double loss, hard, soft, grad_norm;
  };

  /// Forms the clipped gradient of the mean loss over the counted rows of all these batches.
  Result backward(const std::vector<data::Batch>& batches);
  void update(double lr);

  Loss loss_of(const data::Batch& batch, LossOptions options) const;

  void store(Checkpoint& checkpoint) const;
  void restore(const Checkpoint& checkpoint);

 private:
  const Settings& settings_;
  const nn::Decoder& student_;
  const nn::Decoder* teacher_;
  std::vector<Tensor> parameters_;
  nn::NamedTensors optimized_;  // These are the same parameters in the optimizer's order.
  std::unique_ptr<nn::AdamW> optimizer_;
  bool accumulates_in_f32_;
};

}  // namespace distill
