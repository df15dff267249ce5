#pragma once

#include <fusel/losses/detail/problem.h>

namespace fusel::losses {

/// A head's logits, from its hidden · weightᵀ + bias.
Tensor scale_and_cap(const Tensor& projected, double scale, double softcap);

/// A head's first `vocab` logits for some rows of hidden states.
Tensor head_logits(const Side& head, const Tensor& hidden, Index vocab, DType dtype);

}  // namespace fusel::losses
