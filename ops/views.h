#pragma once
// Views share their input's elements and save nothing for backward.

#include <fusel/tensor/tensor.h>

namespace fusel {

/// The same elements in another shape, where one size may be -1. view() throws if the strides do
/// not allow it; reshape() then copies.
Tensor view(const Tensor& x, const Shape& shape);
Tensor reshape(const Tensor& x, const Shape& shape);
/// Merges dimensions `first` to `last`, as reshape() would.
Tensor flatten(const Tensor& x, int first = 0, int last = -1);

Tensor transpose(const Tensor& x, int dim0, int dim1);
/// Dimension i of the result is dimension dims[i] of x.
Tensor permute(const Tensor& x, const Shape& dims);

/// `length` entries of a dimension, from `start`. A negative `start` counts from the end.
Tensor narrow(const Tensor& x, int dim, std::int64_t start, std::int64_t length);
/// Python's x[start:stop:step] along a dimension, with step > 0.
Tensor slice(const Tensor& x, int dim, std::int64_t start, std::int64_t stop,
             std::int64_t step = 1);
/// One entry of a dimension, which goes away.
Tensor select(const Tensor& x, int dim, std::int64_t index);

/// Removes the dimension if its size is 1.
Tensor squeeze(const Tensor& x, int dim);
Tensor unsqueeze(const Tensor& x, int dim);
/// Broadcasts to `shape`, where -1 keeps a size.
Tensor expand(const Tensor& x, const Shape& shape);

}  // namespace fusel
