#pragma once

#include "checkpoint.h"
#include "hidden_term.h"

namespace distill {

/// What a batch from a cache has of its teacher.
inline TopK top_k_in(const data::Batch& batch, Tail tail) {
  return {batch.ids, batch.logprobs, tail, batch.tail_logprob, batch.temperature};
}

/// The student, its optimizer, and the arithmetic of a step.
class Trainer {
 public:
  Trainer(const Settings& settings, nn::Decoder& student, const nn::Decoder* teacher);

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
};

}  // namespace distill
