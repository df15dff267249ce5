#pragma once
// Indices are i64 or i32, in [0, size). A bad one touches no memory: on the CPU the op throws, and
// on a GPU it reads as NaN and the next call that waits for the GPU throws. Each op saves them.
//
// On a GPU, values that land on one element are added in no fixed order, so the last bits of
// scatter_add, and of the gradients of gather and embedding, can differ between runs.

#include <fusel/tensor/tensor.h>

#include <optional>

namespace fusel {

/// out[i][j] = x[i][index[i][j]] for dim 1, and likewise for any rank. `index` has x's rank, and is
/// no larger in the other dimensions.
Tensor gather(const Tensor& x, int dim, const Tensor& index);
/// The entries of `dim` that the vector `index` lists.
Tensor index_select(const Tensor& x, int dim, const Tensor& index);

/// A copy of x with out[i][index[i][j]] = source[i][j]. Of repeated indices, any one may win.
Tensor scatter(const Tensor& x, int dim, const Tensor& index, const Operand& source);
/// The same with +=, accumulated in at least f32.
Tensor scatter_add(const Tensor& x, int dim, const Tensor& index, const Operand& source);

/// The rows `ids` of a [count, width] table: [...] gives [..., width]. Row `padding_idx`, which
/// counts from the end if it is negative, is read like the others but gets no gradient.
Tensor embedding(const Tensor& weight, const Tensor& ids,
                 std::optional<std::int64_t> padding_idx = {});

}  // namespace fusel
