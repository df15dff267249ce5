#include <fusel/train/detail/progress.h>

namespace fusel::train {
namespace {

class Evaluation {
 public:
  Evaluation(nn::Module& model, const LossFn& loss, const dist::Ranks& ranks)
      : model_(model), loss_(loss), ranks_(ranks) {
    model.eval();
  }
  ~Evaluation() { model_.train(was_training_); }

  /// A rank without a turn runs a batch that does not count, to learn the terms' names.
  void add(const std::function<data::Batch()>& read, bool counts = true) {
    ranks_.attempt([&] {
      const data::Batch batch = read();
      with_memory_advice([&] { sums_.add(loss_(batch, 1)); });
      if (counts) tokens_ += batch.counted;
    });
  }

  Scores scores() const {
    std::vector<double> sums;
    ranks_.attempt([&] { sums = sums_.values.to_vector<double>(); });
    const double tokens = ranks_.sum({static_cast<double>(tokens_)})[0];
    for (double& sum : sums) sum = tokens_ > 0 ? sum / tokens : 0;
    return {sums_.named(ranks_.sum(sums)), static_cast<Int>(tokens)};
  }

 private:
  nn::Module& model_;
  const LossFn& loss_;
  const dist::Ranks& ranks_;
  const bool was_training_ = model_.is_training();
  const NoGrad no_grad_;
  TermSums sums_;
  Int tokens_ = 0;
};

}  // namespace

Scores evaluate(nn::Module& model, const LossFn& loss, const data::Batches& batches,
                const dist::Ranks& ranks) {
  Evaluation evaluation(model, loss, ranks);
  const Int rows = batches.rows(), size = batches.batch_size();
  if (ranks.rank() * size >= rows) evaluation.add([&] { return batches.in_order(0, 1); }, false);
  Progress progress(0, rows);
  for (Int row = 0, number = 0; row < rows; row += size) {
    if (number % ranks.size() == ranks.rank())
      evaluation.add([&] { return batches.in_order(row); });
    if (const Int done = std::min(row + size, rows); progress.seconds() > 2)
      progress.show(done, fmt::format("evaluating: {}%", 100 * done / rows));
    // Ranks that never met would drift apart, until the first to finish waited past the timeout.
    if (++number % (Int{8} * ranks.size()) == 0) ranks.sum();
  }
  return evaluation.scores();
}

Scores evaluate(nn::Module& model, const LossFn& loss, std::span<const data::Batch> batches,
                const dist::Ranks& ranks) {
  Evaluation evaluation(model, loss, ranks);
  for (const data::Batch& batch : batches) evaluation.add([&] { return batch; });
  return evaluation.scores();
}

}  // namespace fusel::train
