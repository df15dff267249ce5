#pragma once

#include "inputs.h"

#include <future>

namespace distill {

/// The batches of each step: from the data, or in an on-policy step from the student itself. They
/// depend on the step's number and the student's weights alone, so a run resumes exactly.
class Feed {
 public:
  /// Chooses the settings that follow from the data: the rows' length, the step's size, and the
  /// number of steps. `resumed` is null for a new run.
  Feed(Settings& settings, const Inputs& inputs, const Checkpoint* resumed);

  /// The length of the longest row.
  Int max_time() const { return prompts_ || !batches_ ? s_.seq_len : batches_->max_time(); }
  /// The rows of a step, over all ranks.
  Int step_rows() const { return step_rows_; }
  /// The most rows that a rank has in a step.
  Int rank_rows() const { return (step_rows_ + s_.ranks.size() - 1) / s_.ranks.size(); }
  /// It is null if every step is on-policy.
  const data::Batches* batches() const { return batches_ ? &*batches_ : nullptr; }
  void announce() const;

  /// On-policy steps are spread evenly. Steps count from 0 here.
  bool is_on_policy(Int step) const { return on_policy_before(step + 1) > on_policy_before(step); }

  /// Starts on this rank's batches of a step, which have up to --batch rows. For a GPU, the data is
  /// read and copied by a thread and a stream of their own, and an error waits in the future for
  /// its own step. The student writes only when the result is asked for.
  std::future<std::vector<data::Batch>> start(Int step, const nn::Decoder& student);

  /// A batch on which to try the objective.
  data::Batch sample() const;

 private:
  void choose_step_rows(const Checkpoint* resumed);
  double passes_in_a_step() const;
  Int on_policy_before(Int step) const;
  /// This rank's rows of the step that starts at row `first`, a batch at a time.
  std::vector<data::Span> own_rows(Int first) const;
  std::vector<data::Batch> read(Int first, Stream compute);
  std::vector<data::Batch> write(Int first, const nn::Decoder& student);

  const Settings& s_;
  data::BatchOptions batching_;
  nn::GenerateOptions generation_;
  std::optional<data::Batches> batches_;
  std::optional<data::Prompts> prompts_;
  Int step_rows_ = 0;
  double tokens_in_a_row_ = 0;  // on average
  Stream copies_{s_.device};
};

}  // namespace distill
