#pragma once

#include <fusel/tensor/tensor.h>

namespace fusel {

/// Joins tensors that differ only along `dim`, in the widest of their dtypes. Saves nothing.
Tensor cat(const std::vector<Tensor>& parts, int dim = 0);
/// Joins tensors of one shape along a new dimension.
Tensor stack(const std::vector<Tensor>& parts, int dim = 0);

}  // namespace fusel
