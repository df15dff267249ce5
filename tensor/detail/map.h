#pragma once
// Elementwise functions on tensors, unseen by autograd.

#include <fusel/tensor/backend/layout.h>
#include <fusel/tensor/kernels/functions.h>
#include <fusel/tensor/tensor.h>

#include <initializer_list>
#include <span>

namespace fusel {

using kernels::Fn;

Shape broadcast_shapes(const char* op, const Shape& a, const Shape& b);

/// x's strides when it is broadcast to `shape`.
Shape broadcast_strides(const Tensor& x, const Shape& shape);

/// How a kernel walks `shape` in operands with these strides.
kernels::Layout make_layout(const Shape& shape, std::span<const Shape> strides);

/// out = fn(inputs...), with inputs that are on out's device and broadcast to its shape. The
/// arithmetic is done in the widest of the dtypes, and at least in f32 or i64.
void map_into(const Tensor& out, Fn fn, std::initializer_list<Operand> inputs,
              kernels::Parameters parameters = {});

/// A new tensor of `dtype` with fn(inputs...), after checking their devices and shapes.
Tensor map(const char* op, DType dtype, Fn fn, std::initializer_list<Operand> inputs,
           kernels::Parameters parameters = {});

/// For kernels that take a contiguous tensor. An undefined one gives a null span.
inline kernels::Span span(const Tensor& x) {
  return x.defined() ? kernels::Span{x.data_ptr(), x.dtype()} : kernels::Span{};
}

}  // namespace fusel
