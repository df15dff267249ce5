#pragma once
// The kernels of a Gated DeltaNet. ops/detail/delta_rule.h has the definitions.

#include <fusel/tensor/backend/tile.h>
#include <fusel/tensor/kernels/functions.h>
#include <fusel/tensor/stream.h>

namespace fusel::kernels {

/// What the short convolution's kernels share. They have a row for each token, and a column for
/// each channel.
struct ConvRows {
  static constexpr int taps = 4;

  Span in, weight;         // [tokens, channels], and [taps, channels] with the current token's last
  const Index* positions;  // [tokens]
  Index tokens, channels;

  /// Σ weight[taps - 1 - j] · earlier(j), where that is the row of the j-th token before this one.
  template <class AnyTile, class F>
  FUSEL_HD auto convolve(AnyTile tile, Index reach, F earlier) const {
    typename AnyTile::Pack sum{};
    FUSEL_UNROLLED
    for (int j = 0; j < taps; ++j) {
      if (j > reach) break;
      const auto x = tile.load(earlier(j)), w = tile.load(weight.at((taps - 1 - j) * channels));
      tile.each([&](int k) { sum[k] += w[k] * x[k]; });
    }
    return sum;
  }

  /// Whether the j-th token after this one is of its document.
  FUSEL_HD bool continues(Index token, int j) const {
    return token + j < tokens && positions[token + j] >= j;
  }
};

/// out = silu(the convolution). In generation, each document's last inputs go to its place in
/// `history`, by their positions modulo `taps`. A decoding step reads the earlier ones from there.
struct ShortConv : ConvRows {
  Span out, history;    // [places, taps, channels], or null
  const Index* places;  // [tokens]
  bool decodes;

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    const Index token = tile.row, position = positions[token];
    const auto kept = [&](int j) {
      return history.at((places[token] * taps + (position - j) % taps) * channels);
    };
    auto y = convolve(tile, position, [&](int j) {
      return decodes && j > 0 ? kept(j) : in.at((token - j) * channels);
    });
    tile.each([&](int k) { y[k] = call<Fn::silu>(y[k]); });
    tile.store(out.at(token * channels), y);
    if (history && (decodes || !continues(token, taps)))
      tile.store(kept(0), tile.load(in.at(token * channels)));
  }
};

/// d = upstream · silu'(the convolution), and dweight[taps - 1 - j] = Σ d[t] · in[t - j]. Each row
/// of the grid is a slab of `depth` tokens, which sums its own part of dweight.
struct ShortConvSlopes : ConvRows {
  static constexpr Index depth = 32;
  Span upstream, d, weight_sums;  // The sums are [slabs, taps, channels].

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    std::array<std::array<T, Width>, taps> sums{};
    for (Index t = tile.row * depth; t < smaller((tile.row + 1) * depth, tokens); ++t) {
      const auto earlier = [&](int j) { return in.at((t - j) * channels); };
      auto g = tile.load(upstream.at(t * channels));
      const auto y = convolve(tile, positions[t], earlier);
      tile.each([&](int k) { g[k] = call<Fn::silu_grad>(g[k], y[k]); });
      tile.store(d.at(t * channels), g);
      FUSEL_UNROLLED
      for (int j = 0; j < taps; ++j) {
        if (j > positions[t]) break;
        const auto x = tile.load(earlier(j));
        tile.each([&](int k) { sums[taps - 1 - j][k] += g[k] * x[k]; });
      }
    }
    FUSEL_UNROLLED
    for (int j = 0; j < taps; ++j)
      tile.store(weight_sums.at((tile.row * taps + j) * channels), sums[j]);
  }
};

/// dx[t] = Σ weight[taps - 1 - j] · d[t + j], with d in the place of `in`.
struct ShortConvBackward : ConvRows {
  Span dx;

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    int reach = 0;
    while (reach + 1 < taps && continues(tile.row, reach + 1)) ++reach;
    tile.store(dx.at(tile.row * channels),
               convolve(tile, reach, [&](int j) { return in.at((tile.row + j) * channels); }));
  }
};

/// The delta rule a chunk at a time, for bf16 heads of `size` elements on a GPU. All tensors are
/// contiguous.
struct ChunkedDeltaRule {
  static constexpr int size = 128, chunk = 64;
  static constexpr Index shared_bytes = 156 << 10;

  const BFloat16* qkv;                // [tokens, 2 · key_heads + heads, size]
  const float *log_decay, *log_rate;  // [tokens, heads]
  const Index* starts;                // [documents + 1]; if it is null, each has `length` tokens
  Index documents, length;
  int key_heads, heads;
  BFloat16* out;  // [tokens, heads, size]; in backward it has the upstream gradient

  // Forward leaves these for backward, unless they are null.
  BFloat16* deltas;    // U, as `out` is laid out
  BFloat16* inverses;  // Tᵀ: [tokens, heads, chunk]
  /// [tokens / chunk + 1, heads, size, size]. A document's first chunk starts from 0, and all
  /// others start at least `chunk` tokens apart.
  BFloat16* chunk_states;

  // These are null unless the model is generating.
  float* states = nullptr;                              // [places, heads, size, size]
  const Index *places = nullptr, *positions = nullptr;  // [tokens]

  /// `dqkv` is [tokens, 3 · heads, size], as each head has its own share of dq and dk.
  struct Gradients {
    BFloat16* dqkv;
    float *log_decay, *log_rate;
  };

  void forward(Stream stream) const;
  void backward(Stream stream, Gradients gradients) const;
};

}  // namespace fusel::kernels
