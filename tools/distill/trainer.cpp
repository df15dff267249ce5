#include "trainer.h"

namespace distill {

Trainer::Trainer(const Settings& s, const nn::Decoder& student, const nn::Decoder* teacher,
                 int began_with)
    : settings_(s),
      student_(student),
      teacher_(teacher),
      parameters_(student.parameters()),
      optimized_(student.named_parameters()),
      accumulates_in_f32_(began_with > 1 && s.accumulate > 1 && s.dtype != DType::f32) {
  const auto decays = [&](const auto& named) { return began_with == 1 || named.second.dim() > 1; };
  std::ranges::stable_partition(optimized_, decays);
  std::vector<Tensor> decayed, others;
  for (const auto& named : optimized_) (decays(named) ? decayed : others).push_back(named.second);
  optimizer_ = std::make_unique<nn::AdamW>(
      decayed, nn::AdamWOptions{.lr = s.lr, .beta2 = 0.95, .weight_decay = s.weight_decay});
  optimizer_->add_param_group({.params = others, .weight_decay = 0});
}

Loss Trainer::loss_of(const data::Batch& batch, LossOptions options) const {
  const Head head = student_.head(batch.tokens);
  if (!batch.ids.defined() && teacher_ == nullptr)
    return cross_entropy(head, batch.labels, options);
  options.labels = batch.labels;
  if (teacher_ == nullptr)
    return fusel::distill(head, TopK{batch.ids, batch.logprobs, settings_.tail, batch.tail_logprob},
                          options);
  const Head theirs = [&] {
    const NoGrad no_grad;
    return teacher_->head(batch.tokens);
  }();
  return fusel::distill(head, theirs, options);
}

Trainer::Result Trainer::backward(const std::vector<data::Batch>& batches) {
  LossOptions options = settings_.objective;
  double counted = 0;
  for (const data::Batch& batch : batches) counted += static_cast<double>(batch.counted);
  options.divisor = counted;

  // In bf16, a gradient that is 256 times smaller than the sum so far would be rounded away.
  std::vector<Tensor> sums(accumulates_in_f32_ ? parameters_.size() : 0);
  Tensor terms = zeros({3}, DType::f32, settings_.device);
  for (const data::Batch& batch : batches) {
    const Loss loss = loss_of(batch, options);
    loss.value.backward();
    terms.add_(stack({loss.value.detach(), loss.hard, loss.soft}));
    for (std::size_t i = 0; i < sums.size(); ++i) {
      const Tensor own = parameters_[i].grad();
      sums[i] = sums[i].defined() ? sums[i].add_(own) : own.to(DType::f32);
      parameters_[i].set_grad({});
    }
  }
  for (std::size_t i = 0; i < sums.size(); ++i)
    parameters_[i].set_grad(std::exchange(sums[i], {}).to(settings_.dtype));

  const auto norm = nn::clip_grad_norm_(parameters_, settings_.clip).item<double>();
  const std::vector<double> losses = terms.to_vector<double>();
  return {.loss = losses[0], .hard = losses[1], .soft = losses[2], .grad_norm = norm};
}

void Trainer::update(double lr) {
  optimizer_->set_lr(lr);
  optimizer_->step();
  optimizer_->zero_grad();
}

void Trainer::store(Checkpoint& checkpoint) const {
  checkpoint.model = student_.state_dict();
  checkpoint.take_state(*optimizer_, optimized_);
}

void Trainer::restore(const Checkpoint& checkpoint) {
  checkpoint.give_state(*optimizer_, optimized_, student_);
}

}  // namespace distill
