#include "evaluation.h"

#include "models.h"
#include "progress.h"
#include "trainer.h"

namespace distill {
namespace {

struct Sums {
  double nll = 0, kl = 0, agreement = 0, loss = 0, tokens = 0;
};

void add_batch(const Evaluator& e, const nn::Decoder& model, const data::Batch& batch, Sums& sums) {
  const Settings& s = e.settings;
  const Head student = model.head(batch.tokens, batch.documents);
  const auto sum_of = [](const Tensor& x) { return x.item<double>(); };
  const auto nll_over = [&](std::optional<Int> ids) {
    return sum_of(
        cross_entropy(student, batch.labels, {.vocab_size = ids, .reduction = Reduction::sum})
            .value);
  };
  // Whatever the model gives to ids that the teacher lacks is lost, so it counts here.
  const double nll = nll_over({});
  sums.nll += nll;
  sums.tokens += static_cast<double>(batch.counted);

  LossOptions objective = s.objective;
  objective.reduction = Reduction::sum;
  if (!batch.ids.defined() && e.teacher == nullptr) {
    // A run on a cache has no teacher for other tokens, and can only go by their labels.
    const LossOptions labels_alone{.label_smoothing = objective.label_smoothing,
                                   .z_loss = objective.z_loss,
                                   .reduction = Reduction::sum};
    if (e.with_objective)
      sums.loss += sum_of(cross_entropy(student, batch.labels, labels_alone).value);
    return;
  }
  Teacher teacher = top_k_in(batch, Tail::bucket);
  if (!batch.ids.defined()) teacher = e.teacher->head(batch.tokens, batch.documents);
  const Loss kl = fusel::distill(student, teacher,
                                 {.temperature = batch.temperature.value_or(1),
                                  .labels = batch.labels,
                                  .vocab_size = objective.vocab_size,
                                  .reduction = Reduction::sum,
                                  .metrics = true});
  sums.kl += sum_of(kl.value);
  if (objective.vocab_size < model.vocab_size()) sums.kl += nll - nll_over(objective.vocab_size);
  sums.agreement += sum_of(kl.agreement);
  if (!e.with_objective) return;
  if (batch.ids.defined()) teacher = top_k_in(batch, s.tail);
  objective.labels = batch.labels;
  sums.loss += sum_of(fusel::distill(student, teacher, objective).value);
}

}  // namespace

Scores Evaluator::operator()(const nn::Decoder& model, const data::Batches& batches,
                             Int rows) const {
  const NoGrad no_grad;
  const Ranks& ranks = settings.ranks;
  rows = std::min(rows, batches.rows());
  Sums sums;
  Progress progress(0, rows);
  for (Int row = 0, number = 0; row < rows; row += batch) {
    const Int count = std::min(batch, rows - row);
    if (number % ranks.size() == ranks.rank()) {
      ranks.attempt([&] {
        with_memory_advice([&] { add_batch(*this, model, batches.in_order(row, count), sums); });
      });
    }
    if (progress.seconds() > 2)
      progress.show(row + count, fmt::format("evaluating: {}%", 100 * (row + count) / rows));
    // Ranks that never met would drift apart, until the first to finish waited past the timeout.
    if (++number % (Int{8} * ranks.size()) == 0) ranks.sum();
  }
  const std::vector<double> all =
      ranks.sum({sums.tokens, sums.nll, sums.loss, sums.kl, sums.agreement});
  Scores scores{
      .nll = all[1] / all[0], .loss = all[2] / all[0], .tokens = static_cast<Int>(all[0])};
  if (teacher != nullptr || std::holds_alternative<data::TeacherCache>(batches.source()))
    scores.kl = all[3] / all[0], scores.agreement = all[4] / all[0];
  return scores;
}

}  // namespace distill
