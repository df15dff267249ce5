#pragma once

#include <fusel/losses/detail/problem.h>
#include <fusel/losses/log_probs.h>

namespace fusel::losses {

/// Method::dense. It is made of differentiable ops, so its value has their history.
Loss reference_loss(Problem problem, const LossOptions& options);

/// `problem` is from log_probs_problem().
LogProbs reference_log_probs(const Problem& problem, bool with_entropy);

}  // namespace fusel::losses
