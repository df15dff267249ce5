#pragma once
// The kernels of a Gated DeltaNet. ops/detail/delta_rule.h has the definitions.

#include <fusel/tensor/backend/tile.h>
#include <fusel/tensor/kernels/functions.h>
#include <fusel/tensor/stream.h>

namespace fusel::kernels {

/// What the short convolution's kernels share. A row of their grid is a slab of tokens, and a
/// column is a channel. A thread slides a window through its slab, and so reads each input about
/// once.
struct ConvSlabs {
  static constexpr int taps = 4;
  /// Something of each of `taps` tokens, with the current one's last.
  template <class T, int Width>
  using Window = std::array<typename Tile<T, Width>::Pack, taps>;

  Span in, weight;         // [tokens, channels], and [taps, channels]
  const Index* positions;  // [tokens]
  Index tokens, channels, depth;

  /// The rows row_of(j) of the `count` latest tokens, j = 0 being the last, and zeros before them.
  template <class T, int Width, class F>
  FUSEL_HD static Window<T, Width> window(Tile<T, Width> tile, Index count, F row_of) {
    Window<T, Width> rows{};
    FUSEL_UNROLLED
    for (int j = 0; j < taps; ++j) {
      if (j < count) tile.load(rows[taps - 1 - j], row_of(j));
    }
    return rows;
  }

  template <class T, int Width>
  FUSEL_HD Window<T, Width> weights(Tile<T, Width> tile) const {
    return window(tile, taps, [&](int j) { return weight.at((taps - 1 - j) * channels); });
  }

  /// A tile of token t. It asks for a later token's too, which by its turn has reached the cache.
  template <class T, int Width>
  FUSEL_HD auto load(Tile<T, Width> tile, Span from, Index t) const {
    tile.prefetch(from.at(smaller(t + 4, tokens - 1) * channels));
    return tile.load(from.at(t * channels));
  }

  /// Moves the inputs x on to token t, whose own are y, and returns Σ w · x.
  template <class T, int Width>
  FUSEL_HD auto slide(Tile<T, Width> tile, Window<T, Width>& x, const Window<T, Width>& w, Index t,
                      typename Tile<T, Width>::Pack y) const {
    const bool starts = positions[t] == 0;
    tile.each([&](int k) {
      const T newest = std::exchange(y[k], 0);
      FUSEL_UNROLLED
      for (int j = 0; j < taps; ++j) {
        x[j][k] = j == taps - 1 ? newest : starts ? 0 : x[(j + 1) % taps][k];
        y[k] += w[j][k] * x[j][k];
      }
    });
    return y;
  }
};

/// out = silu(the convolution). In generation, each document's last inputs go to its place in
/// `history`, by their positions modulo `taps`. A decoding step has slabs of one token, and reads
/// the earlier ones from there.
struct ShortConv : ConvSlabs {
  Span out, history;    // [places, taps, channels], or null
  const Index* places;  // [tokens]
  bool decodes;

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    const Index first = tile.row * depth;
    const auto kept = [&](Index t, int back) {
      return history.at((places[t] * taps + (positions[t] - back) % taps) * channels);
    };
    const auto w = weights(tile);
    auto x = window(tile, smaller<Index>(positions[first], taps - 1), [&](int j) {
      return decodes ? kept(first, j + 1) : in.at((first - j - 1) * channels);
    });
    const auto walk = [&](Tile<T, Width> tile, Span in, Span out) {
      for (Index t = first; t < smaller(first + depth, tokens); ++t) {
        auto y = slide(tile, x, w, t, load(tile, in, t));
        tile.each([&](int k) { y[k] = call<Fn::silu>(y[k]); });
        tile.store(out.at(t * channels), y);
        if (history && (decodes || t + taps >= tokens || positions[t + taps] < taps))
          tile.store(kept(t, 0), x[taps - 1]);
      }
    };
    tile.specialize(walk, in, out);
  }
};

/// With d = upstream · silu'(the convolution), and the j for which both tokens are of one document:
///
///   dx[t] = Σ weight[taps - 1 - j] · d[t + j],   dweight[taps - 1 - j] = Σ d[t] · in[t - j]
///
/// d never reaches memory, so a slab computes it for the next one's first tokens too.
struct ShortConvBackward : ConvSlabs {
  Span upstream, dx, weight_sums;  // The sums are [slabs, taps, channels].

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    const Index first = tile.row * depth, end = smaller(first + depth, tokens);
    const auto w = weights(tile);
    auto x = window(tile, smaller<Index>(positions[first], taps - 1),
                    [&](int j) { return in.at((first - j - 1) * channels); });
    Window<T, Width> of_weights{}, of_x{};
    const auto walk = [&](Tile<T, Width> tile, Span in, Span upstream, Span dx) {
      for (Index t = first; t < end + taps - 1; ++t) {
        if (t < tokens) {
          const Index position = positions[t];
          const auto g = load(tile, upstream, t), y = slide(tile, x, w, t, load(tile, in, t));
          tile.each([&](int k) {
            const T d = call<Fn::silu_grad>(g[k], y[k]);
            FUSEL_UNROLLED
            for (int j = 0; j < taps; ++j) {
              if (t < end) of_weights[j][k] += d * x[j][k];
              if (taps - 1 - j <= position) of_x[j][k] += d * w[j][k];
            }
          });
        }
        if (const Index done = t - (taps - 1); done >= first)
          tile.store(dx.at(done * channels), of_x[0]);
        of_x = {of_x[1], of_x[2], of_x[3]};
      }
    };
    tile.specialize(walk, in, upstream, dx);
    FUSEL_UNROLLED
    for (int j = 0; j < taps; ++j)
      tile.store(weight_sums.at((tile.row * taps + j) * channels), of_weights[j]);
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
