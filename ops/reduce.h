#pragma once
// Reductions over every element or along one dimension. They accumulate in at least f32, in a fixed
// order.

#include <fusel/tensor/tensor.h>

namespace fusel {

/// Integers and booleans sum to i64.
Tensor sum(const Tensor& x);
Tensor sum(const Tensor& x, int dim, bool keepdim = false);
Tensor mean(const Tensor& x);
Tensor mean(const Tensor& x, int dim, bool keepdim = false);
/// The running sums along `dim`. Saves nothing.
Tensor cumsum(const Tensor& x, int dim);

/// (Σ |x|^p)^(1/p), for p from 1 to infinity. Where it is 0, so is its gradient. Saves x.
Tensor norm(const Tensor& x, double p = 2);
Tensor norm(const Tensor& x, double p, int dim, bool keepdim = false);

struct ValuesIndices {
  Tensor values, indices;
};

/// A NaN counts as the largest. Of equal values the first is chosen, and gets the gradient; max(x)
/// alone shares it among them.
Tensor max(const Tensor& x);
ValuesIndices max(const Tensor& x, int dim, bool keepdim = false);
Tensor argmax(const Tensor& x);
Tensor argmax(const Tensor& x, int dim, bool keepdim = false);
/// As max(), and a NaN counts as the smallest.
Tensor min(const Tensor& x);
ValuesIndices min(const Tensor& x, int dim, bool keepdim = false);

/// The k largest (or smallest) along `dim`, best first, ordered as by max().
ValuesIndices topk(const Tensor& x, std::int64_t k, int dim = -1, bool largest = true);

}  // namespace fusel
