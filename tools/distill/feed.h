#pragma once

#include "inputs.h"

#include <future>

namespace distill {

/// The batches of each step: from the data, or in an on-policy step from the student itself. They
/// depend on the step's number and the student's weights alone, so a run resumes exactly.
class Feed {
 public:
  Feed(const Settings& settings, const Inputs& inputs);

  /// The length of the longest row.
  Int max_time() const { return prompts_ || !batches_ ? s_.seq_len : batches_->max_time(); }
  void announce() const;

  /// On-policy steps are spread evenly. Steps count from 0 here.
  bool is_on_policy(Int step) const { return on_policy_before(step + 1) > on_policy_before(step); }

  /// Starts on a step's batches. For a GPU, the data is read and copied by a thread and a stream of
  /// their own, and an error waits in the future for its own step. The student writes only when the
  /// result is asked for.
  std::future<std::vector<data::Batch>> start(Int step, const nn::Decoder& student);

  /// A batch on which to try the objective.
  data::Batch sample();

 private:
  Int on_policy_before(Int step) const;
  std::vector<data::Batch> read(Int first, Stream compute);
  std::vector<data::Batch> write(Int first, const nn::Decoder& student);

  const Settings& s_;
  data::BatchOptions batching_;
  nn::GenerateOptions generation_;
  std::optional<data::Batches> batches_;
  std::optional<data::Prompts> prompts_;
  Stream copies_{s_.device};
};

}  // namespace distill
