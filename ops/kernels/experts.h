#pragma once
// The kernels around the GEMMs of a mixture of experts. A choice is one of a token's experts, and
// gets a row of those GEMMs. Each expert's rows lie together, in whole blocks.

#include <fusel/tensor/backend/tile.h>

namespace fusel::kernels {

/// rows[i] = how many choices of the same expert came before choice i. A GPU takes them in any
/// order, as no row's result depends on its place. The grid is [1, choices].
struct CountChoices {
  static constexpr bool scattered = true;
  static bool serial() { return true; }

  const Index* experts;  // [choices]
  int* counts;           // for each expert, from 0
  Index* rows;

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    for (Index i = tile.first; i < tile.first + tile.count; ++i) {
#ifdef __CUDA_ARCH__
      rows[i] = atomicAdd(counts + experts[i], 1);
#else
      rows[i] = counts[experts[i]]++;
#endif
    }
  }
};

/// Adds the blocks of the lower experts to rows[i], and notes whose each block is.
struct PlaceChoices : CountChoices {
  int expert_count, block;
  int* blocks;  // This has the number of blocks in use, and then each one's expert.

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    const auto blocks_below = [&](Index expert) {
      int sum = 0;
      for (Index e = 0; e < expert; ++e) sum += (counts[e] + block - 1) / block;
      return sum;
    };
    for (Index i = tile.first; i < tile.first + tile.count; ++i) {
      const Index row = rows[i] += Index{blocks_below(experts[i])} * block;
      if (row % block == 0) blocks[1 + row / block] = static_cast<int>(experts[i]);
      if (i == 0) blocks[0] = blocks_below(expert_count);
    }
  }
};

/// out[rows[t, j]] = in[t]. The grid is that of `in`.
struct SpreadTokens {
  Span in, out;
  const Index* rows;
  Index each_token, width;

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    const auto x = tile.load(in.at(tile.row * width));
    for (Index i = tile.row * each_token; i < (tile.row + 1) * each_token; ++i)
      tile.store(out.at(rows[i] * width), x);
  }
};

/// out[t] = addend[t] + Σ weights[t, j] · results[rows[t, j]]. The grid is that of `out`.
struct MixChoices {
  Span addend, results, weights, out;
  const Index* rows;
  Index each_token, width;

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    auto sum = tile.load(addend.at(tile.row * width));
    for (Index i = tile.row * each_token; i < (tile.row + 1) * each_token; ++i) {
      const auto y = tile.load(results.at(rows[i] * width));
      tile.each([&, weight = weights.get<T>(i)](int k) { sum[k] += weight * y[k]; });
    }
    tile.store(out.at(tile.row * width), sum);
  }
};

}  // namespace fusel::kernels
