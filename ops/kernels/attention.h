#pragma once

#include <fusel/ops/kernels/paged_cache.h>
#include <fusel/ops/kernels/softmax.h>

namespace fusel::kernels {

/// The softmax of [batch · kv_heads, queries, keys] scores over the keys that each query may see,
/// and 0 elsewhere. A query at position t sees max(t - window + 1, its document's start) to t.
struct CausalSoftmax {
  Span in, out;
  Span document_starts{};  // [batch, time], or null
  Span positions{};        // [batch], or null
  Index queries;
  Index first = 0, group;  // Query i is at position first + i / group, past its row's position.
  Index kv_heads, time = 0, window;

  template <class R, class T = typename R::Value>
  FUSEL_HD void row(R row) const {
    const Index batch = row.index / queries / kv_heads;
    const Index t =
        (positions ? positions.get<Index>(batch) : 0) + first + row.index % queries / group;
    const Index start = document_starts ? document_starts.get<Index>(batch * time + t) : 0;
    const Index begin = larger(start, t - window + 1);
    const Span x = in.at(row.index * row.cols);
    R seen = row;
    seen.cols = t + 1 - begin;
    const Pair<T> found = exponential_sum(seen, x.at(begin));
    const T max = found.first, inverse = 1 / found.second;
    row.map(
        out.at(row.index * row.cols),
        [=](T v, Index key) { return key >= begin && key <= t ? fast_exp(v - max) * inverse : 0; },
        x, ColumnNumbers{});
  }
};

/// RoPE on [batch, time, heads, head_dim]. With a = x[i] and b = x[i + pairs]:
///
///   y[i] = a cos - b sin,   y[i + pairs] = b cos + a sin
///
/// A rotation's transpose is its inverse, so backward is the same with direction -1. The grid has a
/// row for each head at each position, and a column for each pair.
struct Rotate {
  Span in, out, cos, sin;
  Index heads, turned_heads, head_dim;
  Index table_rows, pairs;  // The tables have a row for each position, or for each token.
  int direction;

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    const Index low = tile.row * head_dim, angles = tile.row / heads % table_rows * pairs;
    auto a = tile.load(in.at(low)), b = tile.load(in.at(low + pairs));
    if (tile.row % heads < turned_heads) {
      const auto c = tile.load(cos.at(angles)), s = tile.load(sin.at(angles));
      tile.each([&, sign = T(direction)](int k) {
        const T first = a[k];
        a[k] = first * c[k] - b[k] * sign * s[k];
        b[k] = b[k] * c[k] + first * sign * s[k];
      });
    }
    tile.store(out.at(low), a);
    tile.store(out.at(low + pairs), b);
  }
};

/// norm_rotary() for bf16 on a GPU. All spans are contiguous, and aligned to 16 bytes.
struct NormRotary {
  static constexpr int most_threads = 640;

  Span in{}, out{};         // [tokens, heads + 2 · kv_heads, head_dim]; they may be the same
  Span q_weight, k_weight;  // null without a norm
  const float *cos, *sin;   // [table_rows, pairs]
  Span keys, values;
  const Index* slots;  // [tokens], or null without a cache
  CacheLayout cache;
  Index tokens;
  int heads, kv_heads, head_dim, pairs;
  unsigned table_rows;
  float eps, offset;
  bool over_all_heads;

  int threads() const { return static_cast<int>(round_up((heads + kv_heads) * head_dim / 16, 32)); }
  bool has_kernel() const {
    const bool within_warp = head_dim <= 512 && (head_dim & (head_dim - 1)) == 0;
    return tokens > 0 && head_dim % 16 == 0 && pairs % 8 == 0 && threads() <= most_threads &&
           (!q_weight || over_all_heads || within_warp);
  }

  void forward(Stream stream) const;
  /// `weight_sums` is f32 [slabs, heads + kv_heads, head_dim], or null.
  void backward(Stream stream, Index slabs, Span weight_sums) const;
};

}  // namespace fusel::kernels
