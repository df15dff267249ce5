#include <fusel/train/detail/common.h>

#include <numeric>

namespace fusel::training {

struct Distillation::Outputs {
  nn::DecoderOutput student, teacher;

  /// What teaches a batch, if anything does.
  std::optional<Teacher> target(const data::Batch& batch, Tail tail) const {
    if (batch.ids.defined())
      return TopK{batch.ids,          batch.logprobs,    tail,
                  batch.tail_logprob, batch.temperature, batch.samples};
    if (teacher.head.hidden.defined()) return teacher.head;
    return {};
  }
};

Distillation::Distillation(const nn::Decoder& student, const nn::Decoder* teacher,
                           DistillationOptions options)
    : student_(student), teacher_(teacher), options_(std::move(options)) {
  if (options_.hidden_weight == 0) return;
  if (teacher == nullptr) fail("--hidden-weight needs --teacher");
  if (std::ssize(options_.teacher_layers) != student.num_layers()) {
    fail("--teacher-layers has {} entries, but the student has {} layers",
         options_.teacher_layers.size(), student.num_layers());
  }
  if (student.hidden_size() == teacher->hidden_size()) return;
  const Tensor like = student.parameters()[0];
  projection_ = randn({teacher->hidden_size(), student.hidden_size()}, DType::f32, like.device());
  projection_ = (projection_ / std::sqrt(student.hidden_size())).to(like.dtype());
  register_parameter("hidden_projection", &projection_);
}

Distillation::Outputs Distillation::forward(const data::Batch& batch, bool with_states) const {
  const std::vector<Int> teacher_layers =
      with_states ? options_.teacher_layers : std::vector<Int>{};
  std::vector<Int> student_layers(teacher_layers.size());
  std::iota(student_layers.begin(), student_layers.end(), 0);
  // The teacher goes first, so that its activations are gone before the student's pile up.
  Outputs outputs;
  if (const NoGrad no_grad; teacher_ != nullptr)
    outputs.teacher = teacher_->forward(batch.tokens, {batch.documents, teacher_layers});
  outputs.student = student_.forward(batch.tokens, {batch.documents, student_layers});
  return outputs;
}

Tensor Distillation::hidden_term(const Outputs& outputs, const Tensor& labels) const {
  const auto of_layer = [projection = projection_,
                         counts = labels >= 0](const std::vector<Tensor>& in) {
    const Tensor projected = projection.defined() ? linear(in[0], projection) : in[0];
    return sum(where(counts, 1 - cosine_similarity(projected, in[1], -1), 0));
  };
  // The checkpoints spare several f32 copies of each layer's states.
  std::vector<Tensor> sums = outputs.student.hidden_states;
  for (std::size_t i = 0; i < sums.size(); ++i)
    sums[i] = checkpoint(of_layer, {sums[i], outputs.teacher.hidden_states[i]});
  return mean(stack(sums));
}

Terms Distillation::operator()(const data::Batch& batch, double divisor) const {
  const bool with_states = options_.hidden_weight > 0 && student_.is_training();
  const Outputs outputs = forward(batch, with_states);
  std::optional<Teacher> target = outputs.target(batch, options_.tail);
  LossOptions o = options_.objective;
  if (target && batch.samples.defined() && options_.tail == Tail::bucket &&
      (o.divergence == Divergence::forward_kl || o.divergence == Divergence::cross_entropy)) {
    target = with_samples(std::get<TopK>(*target));
    o.divergence = Divergence::cross_entropy;  // The gradient is the same, and the value unbiased.
  }
  o.divisor = divisor;
  o.counted_rows = batch.counted;
  if (batch.on_policy.value_or(false))
    o.hard_weight = 0;  // The labels are the student's own draws.
  if (target) o.labels = batch.labels;
  // A run on a cache has no teacher for held-out tokens, and can only go by their labels.
  const Loss loss = target ? distill(outputs.student.head, *target, o)
                           : cross_entropy(outputs.student.head, batch.labels,
                                           {.label_smoothing = o.label_smoothing,
                                            .z_loss = o.z_loss,
                                            .vocab_size = o.vocab_size,
                                            .divisor = divisor,
                                            .method = o.method,
                                            .chunk_rows = o.chunk_rows,
                                            .counted_rows = o.counted_rows});
  if (!student_.is_training()) return {loss.value, scores(outputs, batch, divisor).logged};
  Terms terms{loss.value, {{"hard", loss.hard}, {"soft", loss.soft}}};
  if (with_states) {
    terms.logged["hidden"] = hidden_term(outputs, batch.labels) / divisor;
    terms.loss = terms.loss + options_.hidden_weight * terms.logged["hidden"];
  }
  return terms;
}

Terms Distillation::scores(const data::Batch& batch, double divisor) const {
  return scores(forward(batch, false), batch, divisor);
}

Terms Distillation::scores(const Outputs& outputs, const data::Batch& batch, double divisor) const {
  const Head& student = outputs.student.head;
  const auto nll_over = [&](std::optional<Int> ids) {
    return cross_entropy(student, batch.labels, {.vocab_size = ids, .divisor = divisor}).value;
  };
  const Tensor nll = nll_over({});
  const std::optional<Teacher> target = outputs.target(batch, Tail::bucket);
  if (!target) return {nll, {{"nll", nll}}};
  const std::optional<Int> shared = options_.objective.vocab_size;
  const Loss found = distill(student, *target,
                             {.temperature = batch.temperature.value_or(1),
                              .labels = batch.labels,
                              .vocab_size = shared,
                              .divisor = divisor,
                              .metrics = true});
  // Whatever the student gives to ids that the teacher lacks is lost, so it counts here.
  const bool has_more = shared && *shared < student_.vocab_size();
  return {nll,
          {{"nll", nll},
           {"kl", has_more ? found.value + (nll - nll_over(shared)) : found.value},
           {"top1_agreement", found.agreement.to(DType::f64) / divisor}}};
}

}  // namespace fusel::training
