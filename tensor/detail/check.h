#pragma once
// The argument checks that ops share.

#include <fusel/tensor/detail/fail.h>
#include <fusel/tensor/tensor.h>

namespace fusel {

inline void require_defined(const char* op, const Tensor& x, const char* name = "input") {
  if (!x.defined()) fail("{}: {} is undefined", op, name);
}

inline void require_floating(const char* op, const Tensor& x, const char* name = "input") {
  require_defined(op, x, name);
  if (!is_floating(x.dtype())) fail("{}: {} must be floating, but is {}", op, name, x.dtype());
}

inline void require_integer(const char* op, const Tensor& x, const char* name) {
  require_defined(op, x, name);
  if (!is_integer(x.dtype())) fail("{}: {} must be i64 or i32, but is {}", op, name, x.dtype());
}

inline void require_same_device(const char* op, const Tensor& a, const char* a_name,
                                const Tensor& b, const char* b_name) {
  require_defined(op, a, a_name);
  require_defined(op, b, b_name);
  if (a.device() == b.device()) return;
  fail("{}: {} is on {} but {} is on {}; move one with .to()", op, a_name, a.device(), b_name,
       b.device());
}

/// The same device and the same dtype.
inline void require_alike(const char* op, const Tensor& a, const char* a_name, const Tensor& b,
                          const char* b_name) {
  require_same_device(op, a, a_name, b, b_name);
  if (a.dtype() == b.dtype()) return;
  fail("{}: {} is {} but {} is {}; convert one with .to()", op, a_name, a.dtype(), b_name,
       b.dtype());
}

inline void require_shape(const char* op, const Tensor& x, const char* name, const Shape& shape) {
  if (x.shape() != shape) fail("{}: {} has shape {}, but must have {}", op, name, x.shape(), shape);
}

/// `dim` as an index among `rank` dimensions, where -1 is the last.
inline int wrap_dim(const char* op, int dim, int rank) {
  if (dim < -rank || dim >= rank) fail("{}: no dimension {} among {}", op, dim, rank);
  return dim < 0 ? dim + rank : dim;
}

inline int wrap_dim(const char* op, int dim, const Tensor& x) {
  require_defined(op, x);
  return wrap_dim(op, dim, x.dim());
}

}  // namespace fusel
