#pragma once
// All three work along one dimension, in at least f32, and allow -inf among their inputs.

#include <fusel/tensor/tensor.h>

namespace fusel {

/// exp(x) / sum(exp(x)). Saves the output.
Tensor softmax(const Tensor& x, int dim);
/// x - logsumexp(x). Saves the output.
Tensor log_softmax(const Tensor& x, int dim);
/// log(sum(exp(x))): -inf, with gradient 0, if every x is. Saves the input.
Tensor logsumexp(const Tensor& x, int dim, bool keepdim = false);

}  // namespace fusel
