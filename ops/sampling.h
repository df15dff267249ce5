#pragma once
// Ops that draw from the generator of tensor/random.h.

#include <fusel/tensor/tensor.h>

namespace fusel {

/// Zeroes each element with probability p, and divides the others by 1 - p. Unless `training`, it
/// returns x. Saves a boolean mask.
Tensor dropout(const Tensor& x, double p = 0.5, bool training = true);

/// Draws columns of [V] or [rows, V] weights, which need not sum to 1. The result is i64, with
/// `num_samples` in place of V. It waits for the device, to check the weights.
Tensor multinomial(const Tensor& weights, std::int64_t num_samples, bool replacement = false);

}  // namespace fusel
