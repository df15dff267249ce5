#pragma once

#include "checkpoint.h"
#include "hidden_term.h"

namespace distill {

/// The student, its optimizer, and the arithmetic of a step.
class Trainer {
 public:
  /// A run that began with checkpoint version 1 goes on as it began. It decays norms and biases,
  /// accumulates and clips in the weights' dtype, has unfused layers, and gives the padding token's
  /// embedding a gradient.
  Trainer(const Settings& settings, nn::Decoder& student, nn::Decoder* teacher, int began_with);

  /// Every rank calls this, before restore() and step().
  void distribute() { optimizer_->distribute(settings_.ranks); }

  /// Queues one step on the mean loss over the `counted` rows of all ranks' batches, without
  /// waiting for the device. The result holds the loss, its hard, soft and hidden terms, and the
  /// gradient's norm.
  Tensor step(const std::vector<data::Batch>& batches, double counted, LossOptions options,
              double lr);

  /// `value` has all three terms.
  struct Terms : Loss {
    Tensor hidden;
  };
  Terms loss_of(const data::Batch& batch, LossOptions options) const;

  /// Every rank calls this, and the first gets the optimizer's state.
  void store(Checkpoint& checkpoint) const;
  void restore(const Checkpoint& checkpoint);

 private:
  const Settings& settings_;
  const nn::Decoder& student_;
  const nn::Decoder* teacher_;
  std::optional<HiddenTerm> hidden_;
  std::vector<Tensor> parameters_;
  nn::NamedTensors optimized_;  // These are the same parameters in the optimizer's order.
  std::unique_ptr<nn::AdamW> optimizer_;
  bool is_version_1_;
};

}  // namespace distill
