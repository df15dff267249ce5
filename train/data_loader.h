#pragma once

#include <fusel/data/batches.h>
#include <fusel/dist/job.h>
#include <fusel/nn/decoder.h>
#include <fusel/tensor/stream.h>

#include <future>

namespace fusel::training {

/// What fit() trains on. If a step's batches depend on its number and on the model alone, a run
/// resumes exactly.
class BatchSource {
 public:
  virtual ~BatchSource() = default;
  virtual std::int64_t steps() const = 0;
  /// This rank's batches of a step, from step 0. `model` is the one that is being trained.
  /// It must use no collective.
  virtual std::vector<data::Batch> batches(std::int64_t step, const nn::Module& model) = 0;
  /// Stands for all that decides the batches. A resumed run must have the same.
  virtual std::string hash() const { return {}; }
};

/// docs/distill.md has the defaults of the options that are unset, under their flags' names.
struct DataLoaderOptions {
  Device device{};
  std::optional<std::int64_t> steps{};
  double epochs = 1;  ///< gives the steps if they are unset
  std::optional<std::int64_t> seq_len{};
  /// The size of a step over all ranks. Without either, each has `accumulate` batches.
  std::optional<std::int64_t> step_rows{}, step_tokens{};
  std::optional<std::int64_t> batch_size{};  ///< the most rows that a rank runs at once
  std::int64_t accumulate = 1;
  std::uint64_t seed = 0;

  /// The share of the steps whose answers are rollouts of the model, which must be a Decoder. They
  /// end at its tokenizer's stop ids.
  double on_policy = 0;
  std::optional<std::int64_t> max_new_tokens{};
  double temperature = 1, top_p = 1;

  std::int64_t vocab_size = INT32_MAX;
  /// The bounds of a default seq_len.
  std::int64_t min_seq_len = 0, max_seq_len = data::longest_default_row;
};

/// Shuffled batches of a token file or a cache, divided among a launcher's ranks. For a GPU, the
/// next step's are read and copied by a thread and a stream of their own.
class DataLoader : public BatchSource {
 public:
  DataLoader(const data::Source& source, const DataLoaderOptions& options);

  std::int64_t steps() const override { return steps_; }
  std::vector<data::Batch> batches(std::int64_t step, const nn::Module& model) override;
  std::string hash() const override;

  std::int64_t seq_len() const { return batching_.seq_len; }
  std::int64_t max_new_tokens() const { return generation_.max_new_tokens; }
  /// The length of the longest row.
  std::int64_t max_time() const { return has_rollouts() ? seq_len() : batches_->max_time(); }
  /// The rows of a step over all ranks, and the most that one rank has.
  std::int64_t step_rows() const { return step_rows_; }
  std::int64_t rank_rows() const { return (step_rows_ + job_.size - 1) / job_.size; }
  /// The mean number of positions in those rows.
  double step_tokens() const { return tokens_in_a_row_ * static_cast<double>(step_rows_); }
  /// It decides only how a step is divided.
  std::int64_t batch_size() const { return batch_size_; }
  void set_batch_size(std::int64_t rows);
  /// If this has on-policy steps and `source` has only prompts, a loader whose one step is rollouts
  /// of those, for RunOptions. Otherwise it is null.
  std::unique_ptr<DataLoader> held_out_rollouts(const data::Source& source,
                                                std::int64_t max_tokens) const;
  /// A few lines on the packing and the steps.
  std::string describe() const;

 private:
  void choose_lengths();
  void choose_steps();
  /// A row has as many prompts as fill it once each has max_new_tokens() more. One that leaves no
  /// room for those is left out.
  data::Rows rows_of_prompts(const data::TokenFile& file) const;
  bool has_rollouts() const { return options_.on_policy > 0; }
  /// On-policy steps are spread evenly.
  std::int64_t rollouts_before(std::int64_t step) const;
  bool is_on_policy(std::int64_t n) const { return rollouts_before(n + 1) > rollouts_before(n); }
  /// This rank's rows of the step that starts at row `first`, a batch at a time.
  std::vector<data::Span> own_rows(std::int64_t first) const;
  void prefetch(std::int64_t step);
  std::vector<data::Batch> read(const std::vector<data::Span>& spans, Stream compute);
  std::vector<data::Batch> roll_out(std::int64_t first, const nn::Module& model);

  data::Source source_;
  DataLoaderOptions options_;
  dist::Job job_ = dist::Job::from_environment();
  data::BatchOptions batching_;
  nn::GenerateOptions generation_;
  std::unique_ptr<data::Batches> batches_;  // There are none if every step is on-policy.
  data::Rows prompts_;
  std::int64_t steps_ = 0, step_rows_ = 0, batch_size_ = 0, prefetched_step_ = -1;
  double tokens_in_a_row_ = 0, passes_in_a_step_ = 0;
  Stream copies_{options_.device};
  std::future<std::vector<data::Batch>> prefetched_;
};

/// A line on what became of the documents or sequences. It is empty for a stream.
std::string describe_packing(const data::Batches& batches);

}  // namespace fusel::training
