#include "trainer.h"

namespace distill {

Trainer::Trainer(const Settings& s, nn::Decoder& student, const nn::Decoder* teacher)
    : settings_(s),
      student_(student),
      teacher_(teacher),
      parameters_(student.parameters()),
      optimized_(student.named_parameters()) {
  if (s.hidden_weight > 0 && teacher != nullptr) {
    for (const auto& named : hidden_.emplace(student, *teacher, s).named_parameters()) {
      parameters_.push_back(named.second);
      optimized_.push_back(named);
    }
  }
  std::erase_if(parameters_, [](const Tensor& p) { return !p.requires_grad(); });
  std::erase_if(optimized_, [](const auto& named) { return !named.second.requires_grad(); });
  student.set_options({.recompute = s.recompute});
  const auto decays = [](const auto& named) { return named.second.dim() > 1; };
  std::ranges::stable_partition(optimized_, decays);
  std::vector<Tensor> decayed, others;
  for (const auto& named : optimized_) (decays(named) ? decayed : others).push_back(named.second);
  optimizer_ = std::make_unique<nn::AdamW>(
      decayed, nn::AdamWOptions{.lr = s.lr, .beta2 = 0.95, .weight_decay = s.weight_decay});
  optimizer_->add_param_group({.params = others, .weight_decay = 0});
}

Trainer::Terms Trainer::loss_of(const data::Batch& batch, LossOptions options) const {
  const auto run = [&](const nn::Decoder& model, std::vector<Int> HiddenTerm::* layers) {
    return model.forward(batch.tokens,
                         {batch.documents, hidden_ ? *hidden_.*layers : std::vector<Int>{}});
  };
  // The teacher goes first, so that its activations are gone before the student's pile up.
  nn::DecoderOutput theirs;
  if (const NoGrad no_grad; teacher_ != nullptr)
    theirs = run(*teacher_, &HiddenTerm::teacher_layers);
  const nn::DecoderOutput own = run(student_, &HiddenTerm::student_layers);
  options.counted_rows = batch.counted;
  if (!batch.ids.defined() && teacher_ == nullptr)
    return {cross_entropy(own.head, batch.labels, options), {}};
  options.labels = batch.labels;
  if (teacher_ == nullptr)
    return {fusel::distill(own.head, top_k_in(batch, settings_.tail), options), {}};
  Terms terms{fusel::distill(own.head, theirs.head, options), {}};
  if (hidden_) {
    terms.hidden = (*hidden_)(own.hidden_states, theirs.hidden_states, batch.labels) /
                   options.divisor.value_or(batch.counted);
    terms.value = terms.value + settings_.hidden_weight * terms.hidden;
  }
  return terms;
}

Tensor Trainer::step(const std::vector<data::Batch>& batches, double counted, LossOptions options,
                     double lr) {
  const Ranks& ranks = settings_.ranks;
  options.divisor = counted / ranks.size();  // The optimizer takes the mean of the ranks.

  // In bf16, a gradient that is 256 times smaller than the sum so far would be rounded away.
  if (batches.size() > 1 && settings_.dtype != DType::f32) {
    for (const Tensor& p : parameters_) p.set_grad(zeros(p.shape(), DType::f32, p.device()));
  }
  const Tensor terms = zeros({4}, DType::f32, settings_.device);
  for (const data::Batch& batch : batches) {
    const Terms loss = loss_of(batch, options);
    optimizer_->set_requires_gradient_sync(&batch == &batches.back());
    loss.value.backward();
    narrow(terms, 0, 0, 3) += stack({loss.value.detach(), loss.hard, loss.soft});
    if (hidden_) select(terms, 0, 3) += loss.hidden.detach();
  }
  optimizer_->set_lr(lr);
  const Tensor norm = optimizer_->clip_and_step(settings_.clip);
  optimizer_->zero_grad();
  if (ranks.size() > 1) ranks.all_reduce(terms).mul_(1.0 / ranks.size());
  return cat({terms, view(norm, {1})}, 0);
}

void Trainer::store(Checkpoint& checkpoint) const {
  checkpoint.model = student_.state_dict();
  if (hidden_) checkpoint.loss = hidden_->state_dict();
  checkpoint.take_state(*optimizer_, optimized_);
}

void Trainer::restore(const Checkpoint& checkpoint) {
  if (hidden_) hidden_->load_state_dict(checkpoint.loss);
  checkpoint.give_state(*optimizer_, optimized_);
}

}  // namespace distill
