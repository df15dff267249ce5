#pragma once
// Building blocks that ops, losses and modules share. Autograd does not see them.

#include <fusel/ops/kernels/lanes.h>
#include <fusel/tensor/detail/check.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/tensor/detail/map.h>

namespace fusel {

/// Undoes broadcasting: sums x down to `shape`. If it sums, the result is at least f32.
Tensor sum_to(const Tensor& x, const Shape& shape);

/// The sum of the squares of all elements, in at least f32.
Tensor sum_of_squares(const Tensor& x);

/// out = alpha * a · b + beta * out, for matrices or batches of them. a and b share a dtype; out
/// has that dtype or its compute dtype, and contiguous rows. With beta 0, out is not read.
void gemm_into(const Tensor& out, const Tensor& a, const Tensor& b, double alpha = 1,
               double beta = 0);

/// The product of the sizes of dimensions [first, last).
inline std::int64_t extent(const Tensor& x, int first, int last) {
  return Shape(x.shape().begin() + first, x.shape().begin() + last).numel();
}

/// The runs along `dim` of a contiguous tensor, and the grid with one row for each.
inline kernels::Lanes lanes(const Tensor& x, int dim) {
  return {span(x), x.size(dim), extent(x, dim + 1, x.dim())};
}

inline kernels::Grid lane_grid(const Tensor& x, int dim) {
  return {x.shape().without(dim).numel(), x.size(dim), compute_dtype(x.dtype())};
}

}  // namespace fusel
