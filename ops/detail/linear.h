#pragma once

#include <fusel/tensor/tensor.h>

namespace fusel {

/// Gives `y` the history of x · [weights]ᵀ + [biases] + residual, however it was computed.
Tensor record_linear(const char* op, const Tensor& y, const Tensor& x,
                     const std::vector<Tensor>& weights, const std::vector<Tensor>& biases = {},
                     const Tensor& residual = {});

}  // namespace fusel
