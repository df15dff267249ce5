#pragma once

#include <fusel/tensor/backend/tile.h>

namespace fusel::kernels {

/// What the forward and backward kernels share. Rows are contiguous.
struct Normalizer {
  Span in, weight;  // The weight may be null.
  bool centred;
  double eps;

  /// The mean to subtract, and the factor to apply then.
  template <class R, class T = typename R::Value>
  FUSEL_HD Pair<T> moments(const R& row, Span x) const {
    const T mean = centred ? row.sum([](T v) { return v; }, x) / T(row.cols) : 0;
    const T variance = row.sum([=](T v) { return (v - mean) * (v - mean); }, x) / T(row.cols);
    return {mean, 1 / std::sqrt(variance + T(eps))};
  }

  template <class AnyTile, class T = typename AnyTile::Value>
  FUSEL_HD static auto load_or(const AnyTile& tile, Span from, T otherwise) {
    typename AnyTile::Pack pack;
    from ? tile.load(pack, from) : tile.each([&](int k) { pack[k] = otherwise; });
    return pack;
  }
};

/// y = (x - mean) / σ · weight + bias over each row of [rows, width], with σ = √(variance + eps).
/// RMSNorm takes the mean as 0.
struct Norm : Normalizer {
  Span bias, out;  // The bias may be null.

  template <class R, class T = typename R::Value>
  FUSEL_HD void row(R row) const {
    const Span x = in.at(row.index * row.cols);
    const Pair<T> m = moments(row, x);
    row.each_tile([&](const auto& tile) {
      auto y = tile.load(x);
      const auto w = load_or(tile, weight, T{1}), b = load_or(tile, bias, T{0});
      tile.each([&](int k) { y[k] = (y[k] - m.first) * m.second * w[k] + b[k]; });
      tile.store(out.at(row.index * row.cols), y);
    });
  }
};

/// With n the normalised input, g the upstream gradient and u = g · weight:
///
///   dx = (u - mean(u) - n · mean(u n)) / σ,   weight_terms = g · n
///
/// RMSNorm has no mean(u). The terms sum over the rows to the weight's gradient.
struct NormBackward : Normalizer {
  Span upstream;
  Span dx, weight_terms;  // Either may be null.

  template <class R, class T = typename R::Value>
  FUSEL_HD void row(R row) const {
    const Index offset = row.index * row.cols;
    const Pair<T> m = moments(row, in.at(offset));
    const auto each_tile = [&](auto f) {
      row.each_tile([&](const auto& tile) {
        auto n = tile.load(in.at(offset)), u = load_or(tile, weight, T{1});
        auto g = tile.load(upstream.at(offset));
        tile.each([&](int k) {
          n[k] = (n[k] - m.first) * m.second;
          u[k] *= g[k];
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
      if (dx) tile.store(dx.at(offset), u);
      if (weight_terms) tile.store(weight_terms.at(offset), g);
    });
  }
};

}  // namespace fusel::kernels
