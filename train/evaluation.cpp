#include <fusel/train/detail/progress.h>

namespace fusel::training {
namespace {

struct Evaluation {
  /// A rank without a turn runs a batch that does not count, to learn the terms' names.
  void add(const std::function<data::Batch()>& read, bool counts = true) {
    ranks.attempt([&] {
      const NoGrad no_grad;
      const data::Batch batch = read();
      with_memory_advice([&] { sums.add(loss(batch, 1)); });
      if (counts) tokens += batch.counted;
    });
  }

  Scores scores() const {
    std::vector<double> means;
    ranks.attempt([&] { means = sums.values.to_vector<double>(); });
    const double all_tokens = ranks.sum({static_cast<double>(tokens)})[0];
    for (double& mean : means) mean = tokens > 0 ? mean / all_tokens : 0;
    return {sums.named(ranks.sum(means)), static_cast<Int>(all_tokens)};
  }

  const LossFn& loss;
  const dist::Ranks& ranks;
  TermSums sums{};
  Int tokens = 0;
};

}  // namespace

Scores evaluate(const LossFn& loss, const data::Batches& batches, const dist::Ranks& ranks) {
  Evaluation evaluation{loss, ranks};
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

Scores evaluate(const LossFn& loss, std::span<const data::Batch> batches,
                const dist::Ranks& ranks) {
  Evaluation evaluation{loss, ranks};
  for (const data::Batch& batch : batches) evaluation.add([&] { return batch; });
  return evaluation.scores();
}

}  // namespace fusel::training
