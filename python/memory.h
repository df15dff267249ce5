#pragma once
// Tensors on their way between PyTorch and fusel. Neither way copies.

#include <fusel/tensor/tensor.h>

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

namespace fusel::python {

namespace nb = nanobind;

using Array = nb::ndarray<nb::ro>;

/// allocate(bytes, GPU) gives a PyTorch storage, or None. It takes the GIL under an allocator's
/// lock, so tensors are made and dropped without the GIL.
void take_memory_from(const nb::callable& allocate);

/// A view of what came through DLPack. From then on, that device's memory is PyTorch's. `name` is
/// for errors.
Tensor view_of(const std::shared_ptr<Array>& array, const char* op, const char* name);

/// (storage, dtype, offset, shape) of a contiguous tensor, or None for an undefined one. The
/// storage is None if the memory is an input's, or there is none.
nb::object describe(const Tensor& x);

}  // namespace fusel::python
