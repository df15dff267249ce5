#pragma once

#include <fusel/tensor/backend/fault.h>
#include <fusel/tensor/backend/tile.h>
#include <fusel/tensor/stream.h>

namespace fusel::kernels {

/// out[i] = table[ids[i]], where out is [count, width].
struct LookUp {
  static constexpr bool integers = true;

  Span ids, table, out;
  Index table_rows, table_stride, width;
  ErrorFlag fault;

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    const auto id = ids.get<Index>(tile.row);
    const Span to = out.at(tile.row * width);
    if (id >= 0 && id < table_rows) return tile.store(to, tile.load(table.at(id * table_stride)));
    fault.raise(static_cast<double>(id), table_rows);
    tile.map(to, [] { return not_a_number<T>(); });
  }
};

/// sum[id] += Σ g[i] over the i with ids[i] = id, without atomics and so in a fixed order. The grid
/// has a row for each of the sorted ids, among which equal ones form a run.
///
/// One GPU thread would take long over the run of a common token. So a first launch sums the pieces
/// of each run that lie between multiples of `piece`, and a second sums those.
struct SumRuns {
  const Index *ids, *places;   // These are the sorted ids, and where each stood before.
  Span upstream, pieces, sum;  // Both g and `pieces` are [count, width].
  Index count, width, table_rows, piece;
  Index frozen;  // This id gets no gradient.
  bool second;

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    const Index first = tile.row, id = ids[first];
    const bool starts = first == 0 || ids[first - 1] != id || (!second && first % piece == 0);
    if (!starts || id < 0 || id >= table_rows || id == frozen) return;
    const auto next_piece = [&](Index i) { return (i / piece + 1) * piece; };
    const Index end = second ? count : smaller(count, next_piece(first));
    std::array<T, Width> total{};
    for (Index i = first; i < end && ids[i] == id; i = second ? next_piece(i) : i + 1) {
      const auto x = tile.load(second ? pieces.at(i * width) : upstream.at(places[i] * width));
      tile.each([&](int k) { total[k] += x[k]; });
    }
    second ? tile.add(sum.at(id * width), total) : tile.store(pieces.at(first * width), total);
  }
};

/// A stable sort of `count` ids, and of their places with them.
struct SortIds {
  const Index *ids, *places;
  Index *sorted_ids, *sorted_places;
  Index count;
};

void sort_on_gpu(Stream stream, const SortIds& args);

}  // namespace fusel::kernels
