#pragma once

#include <fusel/nn/decoder.h>
#include <fusel/train/trainer.h>

namespace fusel::training {

struct DistillationOptions {
  LossOptions objective{};
  Tail tail = Tail::bucket;  ///< for batches from a cache
  /// The weight of 1 - cos(student's state, teacher's state), averaged over the student's layers.
  double hidden_weight = 0;
  std::vector<std::int64_t> teacher_layers{};  ///< one for each of those
};

/// The loss of fusel-distill, which std::ref() makes a LossFn. The student learns from the teacher,
/// or else from a cache's batches, or else from the labels alone. It logs `hard`, `soft` and
/// `hidden`. As a module, it holds the matrix that projects a student's states to a wider
/// teacher's.
class Distillation : public nn::Module {
 public:
  Distillation(const nn::Decoder& student, const nn::Decoder* teacher, DistillationOptions options);

  /// With the student in eval(), it leaves out the hidden term and logs scores() instead.
  Terms operator()(const data::Batch& batch, double divisor) const;
  /// `nll` as the loss. With a teacher or a cache, `kl` and `top1_agreement` too.
  Terms scores(const data::Batch& batch, double divisor) const;

 private:
  struct Outputs;
  Outputs forward(const data::Batch& batch, bool with_states) const;
  Terms scores(const Outputs& outputs, const data::Batch& batch, double divisor) const;
  Tensor hidden_term(const Outputs& outputs, const Tensor& labels) const;

  const nn::Decoder& student_;
  const nn::Decoder* teacher_;
  DistillationOptions options_;
  Tensor projection_;
};

}  // namespace fusel::training
