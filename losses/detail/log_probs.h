#pragma once
// log_probs() as a stateless pair of functions, for the reason that fused.h gives.

#include <fusel/losses/detail/fused.h>
#include <fusel/losses/log_probs.h>

namespace fusel::losses {

/// Checks a call, and fills its mask.
Problem log_probs_problem(const Student& student, const Tensor& ids,
                          const LogProbsOptions& options);

/// Prepares the gradients that problem.wanted asks for, where the plan allows that.
std::pair<LogProbs, Saved> log_probs_forward(const Problem& problem, bool with_entropy);

/// If forward gave an entropy, either upstream may be undefined.
PerInput<Tensor> log_probs_backward(Saved saved, const LogProbs& upstream, bool retained);

}  // namespace fusel::losses
