#pragma once
// What ops, losses and modules are written with: recording, views, factories, checks and launches,
// and the building blocks below, whose arithmetic autograd does not see.

#include <fusel/autograd/record.h>
#include <fusel/ops/kernels/lanes.h>
#include <fusel/ops/views.h>
#include <fusel/tensor/backend/launch.h>
#include <fusel/tensor/detail/check.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/tensor/detail/map.h>
#include <fusel/tensor/factories.h>

namespace fusel {

using Tensors = std::vector<Tensor>;

/// Undoes broadcasting: sums x down to `shape`. If it sums, the result is at least f32.
Tensor sum_to(const Tensor& x, const Shape& shape);

/// out = alpha * a · b + beta * out, for matrices or batches of them. a and b share a dtype; out
/// has that dtype or its compute dtype, and contiguous rows. With beta 0, out is not read.
void gemm_into(const Tensor& out, const Tensor& a, const Tensor& b, double alpha = 1,
               double beta = 0);

/// out = alpha * a · b + bias + addend, for matrices. Either of the last two may be undefined.
void affine_into(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& bias,
                 const Tensor& addend, double alpha = 1);

/// Gives `y` the history of scale · x · [weights]ᵀ + [biases] + residual, however it was computed.
Tensor record_linear(const char* op, const Tensor& y, const Tensor& x, const Tensors& weights,
                     const Tensors& biases = {}, const Tensor& residual = {}, double scale = 1);

/// cat(parts, 0), which is a view if they lie end to end already.
Tensor stacked(const Tensors& parts);

/// x itself if BLAS can read it, and otherwise a copy.
Tensor blas_readable(const Tensor& x);

/// The sum of a matrix's rows, in at least f32 if there are several.
Tensor sum_of_rows(const Tensor& x);

/// A [rows, cols] workspace whose rows are padded to `unit` elements, as fast GEMMs need.
Tensor workspace(Int rows, Int cols, DType dtype, Device device, Int unit = 64);

/// The last few rows of a weight that a GEMM should take apart. A size that is not a multiple of 8,
/// as GPT-2's vocabulary is, would send cuBLAS to kernels that are several times as slow.
inline Int odd_rows(const Tensor& weight) {
  return weight.device().is_cuda() && weight.size(0) > 1024 ? weight.size(0) % 8 : 0;
}

/// Calls f(first, count) for the other rows, and then for those.
template <class F>
void in_aligned_parts(const Tensor& weight, F f) {
  const Int odd = odd_rows(weight), even = weight.size(0) - odd;
  f(0, even);
  if (odd > 0) f(even, odd);
}

/// The product of the sizes of dimensions [first, last).
inline Int extent(const Tensor& x, int first, int last) {
  return Shape(x.shape().begin() + first, x.shape().begin() + last).numel();
}

/// x as a matrix with its last dimension for columns. An undefined tensor stays so.
inline Tensor as_rows(const Tensor& x) {
  return x.defined() ? reshape(x, {extent(x, 0, x.dim() - 1), x.size(-1)}) : x;
}

/// The transpose of a matrix, or of each in a batch.
inline Tensor flipped(const Tensor& x) { return transpose(x, -2, -1); }

/// x's elements, which must be of type T. An undefined tensor gives null.
template <class T>
T* data_of(const Tensor& x) {
  return static_cast<T*>(span(x).data);
}

/// Whether x starts on a boundary of 16 bytes, as TMA needs.
inline bool is_aligned(const Tensor& x) {
  return reinterpret_cast<std::uintptr_t>(x.data_ptr()) % 16 == 0;
}

/// x without its history if it is also contiguous, and otherwise a copy.
inline Tensor aligned(const Tensor& x) {
  return x.is_contiguous() && is_aligned(x) ? x.detach() : copy_of(x);
}

/// The runs along `dim` of a contiguous tensor, and the grid with one row for each.
inline kernels::Lanes lanes(const Tensor& x, int dim) {
  return {span(x), x.size(dim), extent(x, dim + 1, x.dim())};
}

inline kernels::Grid lane_grid(const Tensor& x, int dim) {
  return {x.shape().without(dim).numel(), x.size(dim), compute_dtype(x.dtype())};
}

/// For each of a row's `values`, the first column whose running sum is above it, or else the last.
Tensor search_sorted(const Tensor& sums, const Tensor& values);

}  // namespace fusel
