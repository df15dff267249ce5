#pragma once

#include <fusel/tensor/backend/half.h>
#include <fusel/tensor/dtype.h>

#include <cstddef>

namespace fusel::kernels {

/// Calls f with `data` as a pointer to its element type, which must be floating.
template <class F>
FUSEL_HD void with_floats(void* data, DType dtype, F f) {
  if (dtype == DType::f32) {
    f(static_cast<float*>(data));
  } else if (dtype == DType::bf16) {
    f(static_cast<BFloat16*>(data));
  } else if (dtype == DType::f16) {
    f(static_cast<Float16*>(data));
  } else {
    f(static_cast<double*>(data));
  }
}

/// The same for any dtype.
template <class F>
FUSEL_HD void with_elements(void* data, DType dtype, F f) {
  if (is_floating(dtype)) {
    with_floats(data, dtype, f);
  } else if (dtype == DType::i64) {
    f(static_cast<std::int64_t*>(data));
  } else if (dtype == DType::i32) {
    f(static_cast<std::int32_t*>(data));
  } else {
    f(static_cast<bool*>(data));
  }
}

/// Evenly spaced elements whose dtype is known only at run time. Kernels convert as they load and
/// store, so they are compiled once for each compute type, not for each mix of dtypes.
struct Span {
  void* data = nullptr;
  DType dtype = DType::f32;
  Index stride = 1;

  FUSEL_HD explicit operator bool() const { return data != nullptr; }

  /// The span that starts `offset` elements further on in memory.
  FUSEL_HD Span at(Index offset) const { return at(offset, stride); }
  FUSEL_HD Span at(Index offset, Index new_stride) const {
    return {static_cast<std::byte*>(data) + offset * size_of(dtype), dtype, new_stride};
  }

  template <class T>
  FUSEL_HD T get(Index i) const {
    if (dtype == dtype_of<T>()) return static_cast<const T*>(data)[i * stride];
    return read<T>(data, dtype, i * stride);
  }

  template <class T>
  FUSEL_HD void set(Index i, T value) const {
    write(data, dtype, i * stride, value);
  }

 private:
  template <class T>
  FUSEL_HD_CALLED static T read(void* data, DType dtype, Index i) {
    T value{};
    with_elements(data, dtype, [&](const auto* p) { value = convert<T>(p[i]); });
    return value;
  }

  template <class T>
  FUSEL_HD_CALLED static void write(void* data, DType dtype, Index i, T value) {
    with_elements(data, dtype, [&]<class E>(E* p) { p[i] = convert<E>(value); });
  }
};

}  // namespace fusel::kernels
