#pragma once
// Logits and losses as they are defined, in ordinary ops.

#include <fusel/losses/detail/problem.h>
#include <fusel/losses/log_probs.h>

namespace fusel::losses {

/// A head's logits, from its hidden · weightᵀ + bias.
Tensor scale_and_cap(const Tensor& projected, double scale, double softcap);

/// A head's first `vocab` logits for some rows of hidden states.
Tensor head_logits(const Side& head, const Tensor& hidden, Index vocab, DType dtype);

/// Method::dense. It is made of differentiable ops, so its value has their history.
Loss reference_loss(Problem problem, const LossOptions& options);

/// `problem` is from log_probs_problem().
LogProbs reference_log_probs(const Problem& problem, bool with_entropy);

}  // namespace fusel::losses
