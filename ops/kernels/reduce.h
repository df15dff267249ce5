#pragma once

#include <fusel/ops/kernels/lanes.h>

namespace fusel::kernels {

/// Sums each lane in `parts` pieces of the grid's width, so that a few long lanes can fill the
/// device. `out` is [lanes, parts].
struct SumLanes {
  static constexpr bool integers = true;

  Lanes in;
  Span out;
  Index parts;
  bool squares;
  double divisor;

  template <class R, class T = typename R::Value>
  FUSEL_HD void row(R row) const {
    const Index start = row.index % parts * row.cols;
    if (row.cols > in.length - start) row.cols = in.length - start;
    const Span lane = in[row.index / parts];
    const T total = row.sum([squares = squares](T x) { return x * (squares ? x : 1); },
                            lane.at(start * lane.stride));
    if (row.is_leader()) out.set(row.index, total / static_cast<T>(divisor));
  }
};

/// Sums [outer, length, inner] to [outer, ceil(length / depth), inner]. Neighbouring threads read
/// neighbouring columns, which a thread group for each lane would not.
struct SumSlabs {
  static constexpr bool integers = true;
  static constexpr Index depth = 32;

  Lanes in;
  Span out;

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    const Index slabs = ceil_div(in.length, depth), start = tile.row % slabs * depth;
    const Span outer = in.base.at(tile.row / slabs * in.length * in.inner);
    std::array<T, Width> total{};
    for (Index i = start; i < start + depth && i < in.length; ++i) {
      const auto x = tile.load(outer.at(i * in.inner));
      tile.each([&](int k) { total[k] += x[k]; });
    }
    tile.store(out.at(tile.row * in.inner), total);
  }
};

/// out[lane] is the first column that holds the lane's maximum, where NaN counts as the largest.
struct Argmax {
  static constexpr bool integers = true;

  Lanes in;
  Index* out;

  template <class R, class T = typename R::Value>
  FUSEL_HD void row(R row) const {
    const Span x = in[row.index];
    const auto largest = [](T a, T b) { return a < b || b != b ? b : a; };
    const T top = row.reduce(x.get<T>(0), largest, [](T v) { return v; }, x);
    const Index none = row.cols;
    const Index first = row.reduce(
        none, [](Index a, Index b) { return a < b ? a : b; },
        [=](T v, Index column) { return v == top || v != v ? column : none; }, x, ColumnNumbers{});
    if (row.is_leader()) out[row.index] = first;
  }
};

}  // namespace fusel::kernels
