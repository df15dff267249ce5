#pragma once

#include <fusel/tensor/backend/layout.h>
#include <fusel/tensor/kernels/functions.h>

namespace fusel::kernels {

/// Operand 0 = fn(the others). The function is chosen once a tile, which costs nothing beside the
/// memory traffic, so one kernel serves every function, dtype and layout.
struct Elementwise {
  static constexpr bool integers = true;

  Fn fn;
  Parameters parameters;
  int operands;
  Layout layout;
  std::array<Span, max_operands> bases;
  std::array<double, max_operands> constants;  // for the inputs whose span is null

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    run(tile, [&](auto apply) { with_function<T>(fn, parameters, apply); });
  }

  template <class T, int Width, class Choose>
  FUSEL_HD void run(Tile<T, Width> tile, Choose choose) const {
    const auto spans = layout.row(tile.row, bases);
    const auto input = [&](auto& pack, int i) {
      if (i >= operands) return;
      if (bases[i]) return tile.load(pack, spans[i]);
      const auto constant = static_cast<T>(constants[i]);
      tile.each([&](int k) { pack[k] = constant; });
    };
    std::array<T, Width> x, y, z;
    input(x, 1);
    input(y, 2);
    input(z, 3);
    choose([&]<class F>(F f) {
      tile.each([&](int k) {
        if constexpr (std::is_invocable_v<F, T>) {
          x[k] = f(x[k]);
        } else if constexpr (std::is_invocable_v<F, T, T>) {
          x[k] = f(x[k], y[k]);
        } else {
          x[k] = f(x[k], y[k], z[k]);
        }
      });
    });
    tile.store(spans[0], x);
  }
};

/// The functions whose long code would take registers from all the others.
struct CostlyElementwise : Elementwise {
  static constexpr bool integers = false;

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    if constexpr (std::is_floating_point_v<T>)
      run(tile, [&](auto apply) { with_costly_function<T>(fn, apply); });
  }
};

}  // namespace fusel::kernels
