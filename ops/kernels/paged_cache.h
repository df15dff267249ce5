#pragma once
// A paged KV cache has keys and values of [blocks, kv_heads, block, head_dim]. A token's slot is
// its block's number times `block`, plus its place there.

#include <fusel/tensor/backend/tile.h>
#include <fusel/tensor/stream.h>

namespace fusel::kernels {

struct CacheLayout {
  static constexpr Index block = 16;
  Index kv_heads, head_dim;

  FUSEL_HD Index offset(Index number, Index place, Index kv_head) const {
    return ((number * kv_heads + kv_head) * block + place) * head_dim;
  }
  FUSEL_HD Index offset_of_slot(Index slot, Index kv_head) const {
    return offset(slot / block, slot % block, kv_head);
  }
};

/// to[slots[t], h] = from[t, h], for the keys and the values. The grid has a row for each head of
/// each token, and a column for each of its elements.
struct AppendToCache {
  std::array<Span, 2> from;  // [tokens, kv_heads, head_dim]
  std::array<Span, 2> to;
  std::array<Index, 2> token_strides;
  const Index* slots;  // [tokens]
  CacheLayout layout;

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    const Index token = tile.row / layout.kv_heads, head = tile.row % layout.kv_heads;
    const Index at = layout.offset_of_slot(slots[token], head);
    for (int i = 0; i < 2; ++i)
      tile.store(to[i].at(at),
                 tile.load(from[i].at(token * token_strides[i] + head * layout.head_dim)));
  }
};

/// Where the cache has the tokens that a query sees. There is a row for each head of each sequence.
struct PagedRows {
  CacheLayout layout;
  const Index* table;      // [sequences, longest / block]: the numbers of each one's blocks
  const Index* positions;  // [sequences]: those of the queries
  Index heads, longest, window;

  /// Calls f(t, offset) for each position t in [begin, end) that the row sees.
  template <class F>
  FUSEL_HD void each_seen(Index row, Index begin, Index end, F f) const {
    const Index sequence = row / heads, kv_head = row % heads / (heads / layout.kv_heads);
    const Index* blocks = table + sequence * (longest / CacheLayout::block);
    const Index last = end <= positions[sequence] ? end - 1 : positions[sequence];
    for (Index t = larger(begin, positions[sequence] - window + 1); t <= last;) {
      Index at = layout.offset(blocks[t / CacheLayout::block], t % CacheLayout::block, kv_head);
      for (const Index next = round_up(t + 1, CacheLayout::block); t < next && t <= last;
           at += layout.head_dim)
        f(t++, at);
    }
  }
};

/// scores[row, t] = scale · q[row] · key of t, or 0 if t is not seen. Both are [rows, ...], and the
/// grid is that of the scores.
struct PagedScores {
  static constexpr bool scattered = true;
  PagedRows rows;
  Span q, keys, scores;
  double scale;

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    const Index size = rows.layout.head_dim;
    typename Tile<T, Width>::Pack found{};
    rows.each_seen(tile.row, tile.first, tile.first + tile.count, [&](Index t, Index at) {
      // One thread takes a whole dot product, in the widest loads that its device has.
      const Row<T, (Width > 1 ? 64 : 8), OneThread> head{0, size, {}};
      found[Width > 1 ? t - tile.first : 0] =
          static_cast<T>(scale) *
          head.sum([](T a, T b) { return a * b; }, q.at(tile.row * size), keys.at(at));
    });
    tile.store(scores.at(tile.row * rows.longest), found);
  }
};

/// out[row] = Σ p[row, t] · value of t. The grid is that of `out`, [rows, head_dim].
struct PagedValues {
  PagedRows rows;
  Span p, values, out;

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    typename Tile<T, Width>::Pack sum{}, value;
    rows.each_seen(tile.row, 0, rows.longest, [&](Index t, Index at) {
      const T weight = p.get<T>(tile.row * rows.longest + t);
      tile.load(value, values.at(at));
      tile.each([&](int k) { sum[k] += weight * value[k]; });
    });
    tile.store(out.at(tile.row * rows.layout.head_dim), sum);
  }
};

/// All of decoding's attention, for bf16 on a GPU. Heads are aligned to 16 bytes, and have at most
/// 256 elements.
struct PagedAttention {
  PagedRows rows;
  Span q, keys, values, out;
  Index q_stride;  // from one sequence to the next
  float scale;
};

void attend_on_tensor_cores(Stream stream, Index sequences, const PagedAttention& args);

}  // namespace fusel::kernels
