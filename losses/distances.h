#pragma once
// Losses on hidden states. They are composed of ordinary ops, in at least f32, and the result has
// that dtype too. The two operands broadcast, and both get gradients.

#include <fusel/losses/losses.h>

namespace fusel {

/// (a - b)².
Tensor mse_loss(const Tensor& a, const Tensor& b, Reduction reduction = Reduction::mean);

/// Σ a b / (max(‖a‖, eps) · max(‖b‖, eps)) along `dim`. A row of zeros gives 0, and finite
/// gradients.
Tensor cosine_similarity(const Tensor& a, const Tensor& b, int dim = 1, double eps = 1e-8);

}  // namespace fusel
