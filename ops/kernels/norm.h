#pragma once

#include <fusel/tensor/backend/tile.h>
#include <fusel/tensor/stream.h>

namespace fusel::kernels {

/// What the forward and backward kernels share. Rows are contiguous.
struct Normalizer {
  Span in, weight;  // The weight may be null.
  Span moments;     // It is [rows, 2], with each row's mean and 1 / σ. Forward may be without it.
  bool centred;
  double offset;  // It is added to the weight.

  template <class AnyTile, class T = typename AnyTile::Value>
  FUSEL_HD static auto load_or(const AnyTile& tile, Span from, T otherwise) {
    typename AnyTile::Pack pack;
    from ? tile.load(pack, from) : tile.each([&](int k) { pack[k] = otherwise; });
    return pack;
  }
};

/// y = (x - mean) / σ · weight + addend over each row of [rows, width], with σ = √(variance + eps).
/// RMSNorm takes the mean as 0.
struct Norm : Normalizer {
  Span addend, out;  // The addend is LayerNorm's bias, RMSNorm's residual, or null.
  double eps;

  template <class R, class T = typename R::Value>
  FUSEL_HD void row(R row) const {
    const Span x = in.at(row.index * row.cols);
    const T mean = centred ? row.sum([](T v) { return v; }, x) / T(row.cols) : 0;
    const T variance = row.sum([=](T v) { return (v - mean) * (v - mean); }, x) / T(row.cols);
    const Pair<T> m{mean, 1 / std::sqrt(variance + T(eps))};
    if (moments && row.is_leader()) static_cast<Pair<T>*>(moments.data)[row.index] = m;
    row.each_tile([&](const auto& tile) {
      auto y = tile.load(x);
      const auto w = load_or(tile, weight, T{1}),
                 b = load_or(tile, addend.at(addend && !centred ? row.index * row.cols : 0), T{0});
      tile.each([&](int k) { y[k] = (y[k] - m.first) * m.second * (w[k] + T(offset)) + b[k]; });
      tile.store(out.at(row.index * row.cols), y);
    });
  }
};

/// With n the normalised input, g the upstream gradient and u = g · weight:
///
///   dx = (u - mean(u) - n · mean(u n)) / σ,   dweight = Σ g · n over the rows
///
/// RMSNorm has no mean(u). Each row of the grid is a slab of `depth` rows, which sums its own part
/// of dweight. That needs no atomics, and the sums stay in cache.
struct NormBackward : Normalizer {
  Span upstream;
  Span dx, weight_sums;  // Either may be null. The sums are [slabs, width].
  bool adds;             // Whether dx holds the residual stream's gradient already.
  Index rows, depth;

  template <class R>
  FUSEL_HD void row(R slab) const {
    const Index first = slab.index * depth, end = smaller(first + depth, rows);
    for (Index i = first; i < end; ++i) one_row(slab, i, i == first);
  }

  template <class R, class T = typename R::Value>
  FUSEL_HD void one_row(R row, Index index, bool starts_slab) const {
    const Index start = index * row.cols;
    const Pair<T> m = static_cast<const Pair<T>*>(moments.data)[index];
    const auto each_tile = [&](auto f) {
      row.each_tile([&](const auto& tile) {
        auto n = tile.load(in.at(start)), u = load_or(tile, weight, T{1});
        auto g = tile.load(upstream.at(start));
        tile.each([&](int k) {
          n[k] = (n[k] - m.first) * m.second;
          u[k] = (u[k] + T(offset)) * g[k];
        });
        f(tile, n, u, g);
      });
    };
    Pair<T> sums{};
    each_tile([&](const auto& tile, auto& n, auto& u, auto&) {
      sums = tile.fold(sums, Add{}, [&](int k) { return Pair<T>{u[k], u[k] * n[k]}; });
    });
    sums = row.group.all(sums, Add{});
    const T mean_u = centred ? sums.first / T(row.cols) : 0, mean_un = sums.second / T(row.cols);
    each_tile([&](const auto& tile, auto& n, auto& u, auto& g) {
      tile.each([&](int k) {
        u[k] = (u[k] - mean_u - n[k] * mean_un) * m.second;
        g[k] *= n[k];
      });
      if (dx) adds ? tile.add(dx.at(start), u) : tile.store(dx.at(start), u);
      if (!weight_sums) return;
      const Span own = weight_sums.at(row.index * row.cols);
      starts_slab ? tile.store(own, g) : tile.add(own, g);
    });
  }
};

/// Faster kernels for RMSNorm in bf16 on a GPU. They return false for any other call.
bool launch_in_registers(Stream stream, Grid grid, const Norm& args);
bool launch_in_registers(Stream stream, Grid grid, const NormBackward& args);

}  // namespace fusel::kernels
