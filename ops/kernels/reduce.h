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

/// The running sums of [outer, length, inner] along the middle, from its start or from its end.
/// Each slab begins with the running sum of the slabs before it, which `totals` has as SumSlabs
/// lays them out. It is null if there is one slab.
struct ScanSlabs {
  static constexpr bool integers = true;

  Lanes in;
  Span totals, out;
  bool reversed;

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    const Index slabs = ceil_div(in.length, SumSlabs::depth), slab = tile.row % slabs;
    const Index start = slab * SumSlabs::depth,
                count = in.length - start < SumSlabs::depth ? in.length - start : SumSlabs::depth;
    std::array<T, Width> total;
    tile.each([&](int k) { total[k] = 0; });
    if (slab != (reversed ? slabs - 1 : 0))
      tile.load(total, totals.at((tile.row + (reversed ? 1 : -1)) * in.inner));
    for (Index i = 0; i < count; ++i) {
      const Index at =
          (tile.row / slabs * in.length + start + (reversed ? count - 1 - i : i)) * in.inner;
      const auto x = tile.load(in.base.at(at));
      tile.each([&](int k) { total[k] += x[k]; });
      tile.store(out.at(at), total);
    }
  }
};

/// The first column that holds the maximum, or the minimum, where a NaN wins either. Each lane is
/// taken in `parts` pieces of the grid's width, and `out` is [lanes, parts].
struct Argmax {
  static constexpr bool integers = true;

  Lanes in;
  Index* out;
  Index parts;
  bool smallest;

  template <class R, class T = typename R::Value>
  FUSEL_HD void row(R row) const {
    const Index start = row.index % parts * row.cols;
    if (row.cols > in.length - start) row.cols = in.length - start;
    const Span lane = in[row.index / parts], x = lane.at(start * lane.stride);
    const auto better = [smallest = smallest](T a, T b) {
      return (smallest ? b < a : a < b) || b != b ? b : a;
    };
    const T top = row.reduce(x.get<T>(0), better, [](T v) { return v; }, x);
    const Index none = row.cols;
    const Index first = row.reduce(
        none, [](Index a, Index b) { return a < b ? a : b; },
        [=](T v, Index column) { return v == top || v != v ? column : none; }, x, ColumnNumbers{});
    if (row.is_leader()) out[row.index] = start + first;
  }
};

}  // namespace fusel::kernels
