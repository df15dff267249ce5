#pragma once
// Indices are i64 or i32, in [0, size). A bad one touches no memory: on the CPU the op throws, and
// on a GPU it reads as NaN and the next call that waits for the GPU throws. Each op saves them.
//
// Values that land on one element do so in the order of the index: on the CPU always, and on a GPU
// after set_deterministic(true). The gradient of embedding is summed in a fixed order everywhere.

#include <fusel/tensor/tensor.h>

#include <optional>

namespace fusel {

/// out[i][j] = x[i][index[i][j]] for dim 1, and likewise for any rank. `index` has x's rank, and is
/// no larger in the other dimensions.
Tensor gather(const Tensor& x, int dim, const Tensor& index);
/// The entries of `dim` that the vector `index` lists.
Tensor index_select(const Tensor& x, int dim, const Tensor& index);

/// A copy of x with out[i][index[i][j]] = source[i][j]. Of repeated indices, the last to land wins.
Tensor scatter(const Tensor& x, int dim, const Tensor& index, const Operand& source);
/// The same with +=, accumulated in at least f32.
Tensor scatter_add(const Tensor& x, int dim, const Tensor& index, const Operand& source);

/// The rows `ids` of a [count, width] table: [...] gives [..., width]. Row `padding_idx`, which
/// counts from the end if it is negative, is read like the others but gets no gradient.
Tensor embedding(const Tensor& weight, const Tensor& ids,
                 std::optional<std::int64_t> padding_idx = {});

}  // namespace fusel
