#pragma once

#include <fusel/tensor/backend/tile.h>

namespace fusel::kernels {

/// Several tensors in one launch, as a model has hundreds and most are small. Each is cut into rows
/// of `row_length` elements. The list travels in the kernel's arguments, so no copy comes first.
template <class Item>
struct TensorList {
  static constexpr int capacity = 32;
  static constexpr Index row_length = 1 << 14;

  struct Entry {
    Item item;
    Index size, end_row;
  };

  std::array<Entry, capacity> entries;
  int count = 0;

  Index rows() const { return count > 0 ? entries[count - 1].end_row : 0; }
  void add(const Item& item, Index size) {
    entries[count] = {item, size, rows() + ceil_div(size, row_length)};
    ++count;
  }

  /// Calls f(item, the row's first element, the elements from there on).
  template <class F>
  FUSEL_HD void at(Index row, F f) const {
    int low = 0;
    for (int step = capacity / 2; step > 0; step /= 2) {
      if (low + step < count && entries[low + step - 1].end_row <= row) low += step;
    }
    const Index first = (row - (low > 0 ? entries[low - 1].end_row : 0)) * row_length;
    f(entries[low].item, first, entries[low].size - first);
  }
};

/// Runs a tile kernel whose grid is [1, elements] on each tensor.
template <class Kernel>
struct ForEach {
  TensorList<Kernel> list;

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    list.at(tile.row, [&](const Kernel& kernel, Index first, Index rest) {
      const auto count = smaller<Index>(tile.count, rest - tile.first);
      if (count > 0) kernel.tile(Tile<T, Width>{0, first + tile.first, static_cast<int>(count)});
    });
  }
};

/// sums[row] = Σ x² over each row of the list.
struct SumSquares {
  TensorList<Span> list;
  Span sums;

  template <class R, class T = typename R::Value>
  FUSEL_HD void row(R row) const {
    list.at(row.index, [&](Span x, Index first, Index rest) {
      row.cols = smaller(row.cols, rest);
      const T total = row.sum([](T v) { return v * v; }, x.at(first));
      if (row.is_leader()) sums.set(row.index, total);
    });
  }
};

}  // namespace fusel::kernels
