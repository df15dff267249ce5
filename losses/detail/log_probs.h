#pragma once
// log_probs() as a stateless pair of functions, for the reason that fused.h gives.

#include <fusel/losses/detail/problem.h>
#include <fusel/losses/log_probs.h>

namespace fusel::losses {

/// Checks a call, and fills its mask.
Problem log_probs_problem(const Student& student, const Tensor& ids,
                          const LogProbsOptions& options);

LogProbs log_probs_forward(const Problem& problem, bool with_entropy);

/// Forms the gradients that problem.wanted asks for. Either upstream may be undefined.
PerInput<Tensor> log_probs_backward(const Problem& problem, const LogProbs& upstream);

}  // namespace fusel::losses
