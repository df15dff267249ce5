#pragma once

#include <fusel/tensor/backend/tile.h>
#include <fusel/tensor/shape.h>

namespace fusel::kernels {

inline constexpr int max_operands = 4;

/// One shape as several strided operands store it, innermost dimension first. That dimension is the
/// grid's columns, and the others together are its rows.
struct Layout {
  int rank = 0;
  std::array<Index, max_dims> sizes{1};
  std::array<std::array<Index, max_dims>, max_operands> strides{};

  Grid grid(DType compute) const {
    Index rows = 1;
    for (int d = 1; d < rank; ++d) rows *= sizes[d];
    return {rows, sizes[0], compute};
  }

  /// Each operand's span of one row, given the spans of their first elements.
  template <std::size_t N>
  FUSEL_HD std::array<Span, N> row(Index row, const std::array<Span, N>& bases) const {
    std::array<Index, N> offsets{};
    for (int d = 1; d < rank; ++d) {
      const Index outer = d + 1 == rank ? 0 : row / sizes[d];
      FUSEL_LANES
      for (std::size_t i = 0; i < N; ++i) offsets[i] += (row - outer * sizes[d]) * strides[i][d];
      row = outer;
    }
    std::array<Span, N> spans;
    FUSEL_LANES
    for (std::size_t i = 0; i < N; ++i) spans[i] = bases[i].at(offsets[i], strides[i][0]);
    return spans;
  }
};

}  // namespace fusel::kernels
