#pragma once

#include <fusel/tensor/backend/tile.h>

namespace fusel::kernels {

/// A contiguous parameter, its gradient, and its f32 master if it has 16 bits.
struct Weights {
  Span parameter, master, grad;

  template <class T, int Width>
  FUSEL_HD auto load(Tile<T, Width> tile) const {
    auto values = tile.load(parameter);
    if (!master) return values;
    // A master that does not round to the parameter is new, or the user has written since.
    const auto exact = tile.load(master);
    auto rounded = exact;
    tile.round_to(parameter.dtype, rounded);
    tile.each([&](int k) { values[k] = rounded[k] == values[k] ? exact[k] : values[k]; });
    return values;
  }

  template <class T, int Width, class Pack>
  FUSEL_HD void store(Tile<T, Width> tile, const Pack& values) const {
    tile.store(parameter, values);
    if (master) tile.store(master, values);
  }
};

/// v = momentum · v + g + weight_decay · p, and p -= lr · v. The grid is [1, elements].
struct SgdUpdate {
  Weights weights;
  Span velocity;  // It is null without momentum.
  double lr, momentum, weight_decay;

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    auto p = weights.load(tile), step = tile.load(weights.grad);
    tile.each([&](int k) { step[k] += T(weight_decay) * p[k]; });
    if (velocity) {
      const auto v = tile.load(velocity);
      tile.each([&](int k) { step[k] += T(momentum) * v[k]; });
      tile.store(velocity, step);
    }
    tile.each([&](int k) { p[k] -= T(lr) * step[k]; });
    weights.store(tile, p);
  }
};

/// At step t, over a grid of [1, elements], with g the gradient times its clipping factor:
///
///   m += (1 - β₁)(g - m),   v += (1 - β₂)(g² - v)
///   p -= lr · weight_decay · p + lr / (1 - β₁ᵗ) · m / (√(v / (1 - β₂ᵗ)) + eps)
struct AdamWUpdate {
  Weights weights;
  Span first, second;
  const void* grad_factor;  // It points to one number of the compute type, or is null.
  double rate1, rate2;      // 1 - beta
  double eps, decay;
  double step_size, second_scale;  // These are lr / (1 - β₁ᵗ) and 1 / (1 - β₂ᵗ).

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    auto p = weights.load(tile), m = tile.load(first), v = tile.load(second);
    auto g = tile.load(weights.grad);
    const T factor = grad_factor != nullptr ? *static_cast<const T*>(grad_factor) : 1;
    tile.each([&](int k) {
      g[k] *= factor;
      m[k] += T(rate1) * (g[k] - m[k]);
      v[k] += T(rate2) * (g[k] * g[k] - v[k]);
      p[k] -= T(decay) * p[k] + T(step_size) * m[k] / (std::sqrt(v[k] * T(second_scale)) + T(eps));
    });
    tile.store(first, m);
    tile.store(second, v);
    weights.store(tile, p);
  }
};

}  // namespace fusel::kernels
