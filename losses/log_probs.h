#pragma once

#include <fusel/losses/losses.h>

namespace fusel {

struct LogProbsOptions {
  double temperature = 1;  ///< divides the logits
  bool entropy = false;
  // The rest are as in LossOptions. A row's weight multiplies its values and its entropy.
  Tensor weights{};
  std::optional<std::int64_t> vocab_size{}, chunk_rows{};
  Method method = Method::fused;
};

/// The first two have a history, and are f32, or f64 for an f64 student.
struct LogProbs {
  Tensor values{};   ///< [..., K]; 0 in an empty slot and in a skipped row
  Tensor entropy{};  ///< [...], if it was asked for; 0 in a skipped row
  Tensor argmax{};   ///< [...], i64; -1 in a skipped row
};

/// The student's log-probabilities at `ids` [..., K], where -1 is an empty slot and K is at most
/// max_top_k. Of a Head it holds a chunk of rows' logits at a time, which backward as a rule
/// computes again.
LogProbs log_probs(const Student& student, const Tensor& ids, const LogProbsOptions& options = {});

}  // namespace fusel
