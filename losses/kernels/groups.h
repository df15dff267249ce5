#pragma once

#include <fusel/tensor/backend/tile.h>

namespace fusel::kernels {

/// The maximum and log Σ exp(z - maximum) of each group of 64 neighbouring logits, from [rows,
/// vocab] to two of [rows, groups]. The last group may be shorter. A NaN makes its group's sum NaN.
struct GroupStats {
  static constexpr bool scattered = true;
  static constexpr int size = 64, width = 8;

  Span logits, maxima, log_sums;
  Index vocab, groups;

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    for (Index group = tile.first; group < tile.first + tile.count; ++group) {
      const Index end = smaller((group + 1) * size, vocab);
      T max = -infinity<T>(), sum = 0;
      for (Index first = group * size; first < end; first += width) {
        const Tile<T, width> run{0, first, static_cast<int>(smaller<Index>(width, end - first))};
        const auto z = run.load(logits.at(tile.row * vocab));
        const T next = run.fold(max, Larger{}, [&](int k) { return z[k]; }),
                shift = finite_or_zero(next);
        sum = run.fold(sum * fast_exp(max - shift), Add{},
                       [&](int k) { return fast_exp(z[k] - shift); });
        max = next;
      }
      maxima.set(tile.row * groups + group, max);
      log_sums.set(tile.row * groups + group, std::log(sum));
    }
  }
};

}  // namespace fusel::kernels
