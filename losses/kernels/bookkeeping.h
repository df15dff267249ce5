#pragma once
// The small kernels around the row loss.

#include <fusel/losses/kernels/row_loss.h>

namespace fusel::kernels {

/// Decides each row's label and weight. One group takes the whole batch, as a single row.
struct PlanRows {
  static constexpr bool scattered = true;

  Span labels, weights;  // contiguous, or null
  Index ignore_index, vocab;
  Index shifted_length;  // of a sequence; 0 without `shift`
  bool mean;
  double divisor;  // 0 for the sum of the weights
  Alarm fault, weight_fault;

  Index* row_labels;
  Span row_weights, count, weight_sum, scale;

  template <class R, class T = typename R::Value>
  FUSEL_HD void row(R row) const {
    const Index ahead = shifted_length > 0 ? 1 : 0;
    Pair<double> sums{};
    for (Index i = row.group.lane(); i < row.cols; i += row.group.lanes()) {
      Index label = -1;
      T weight = 0;
      if (ahead == 0 || (i + 1) % shifted_length != 0) {
        if (labels) label = labels.get<Index>(i + ahead);
        weight = labels && label == ignore_index ? 0 : weights ? weights.get<T>(i + ahead) : 1;
      }
      if (!(weight >= 0 && weight < infinity<T>())) {
        weight_fault.raise(weight);
        weight = not_a_number<T>();
      }
      if (labels && weight != 0 && (label < 0 || label >= vocab)) {
        fault.raise(static_cast<double>(label), vocab);
        weight = not_a_number<T>();
        label = 0;
      }
      row_labels[i] = weight == 0 ? -1 : label;
      static_cast<T*>(row_weights.data)[i] = weight;
      sums = sums + Pair<double>{weight != 0 ? 1.0 : 0.0, weight};
    }
    sums = row.group.all(sums, Add{});
    if (!row.is_leader()) return;
    count.set(0, sums.first);
    weight_sum.set(0, sums.second);
    const double denominator = !mean ? 1 : divisor > 0 ? divisor : sums.second;
    scale.set(0, denominator == 0 ? 0 : 1 / denominator);
  }
};

/// Sums each statistic over the batch, in f64 and in a fixed order.
struct Totals {
  Span report, scale, out, correct_count;

  template <class R, class T = typename R::Value>
  FUSEL_HD void row(R row) const {
    const double total =
        row.reduce(0.0, Add{}, [](T x) { return double{x}; }, report.at(row.index * row.cols));
    if (!row.is_leader()) return;
    out.set(row.index, row.index <= soft ? total * scale.get<double>(0) : total);
    if (row.index == correct) correct_count.set(0, total);
  }
};

/// Copies rows between the batch and a chunk, each times its own factor if there are any.
struct MoveRows {
  Chunk chunk;
  Rows from, to;
  const float* factors = nullptr;

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    const RowId id = chunk[tile.row];
    const T factor = factors != nullptr ? factors[tile.row] : 1;
    tile.map(to[id], [=](T x) { return x * factor; }, from[id]);
  }
};

/// out = in * upstream over `size` elements, in runs of the grid's width. In place and with
/// upstream 1, which the host cannot know without waiting, it touches no memory.
struct Rescale {
  Span in, out, upstream;
  Index size;
  // If set, the runs are rows of logits. A label's entry is the largest of its row and nearly the
  // same in all, so a second rounding would not average out: it is redone from its exact value.
  const Index* labels = nullptr;
  Span label_gradient{};

  template <class R, class T = typename R::Value>
  FUSEL_HD void row(R row) const {
    const T factor = upstream.get<T>(0);
    if (factor == 1 && in.data == out.data) return;
    const Index start = row.index * row.cols;
    if (row.cols > size - start) row.cols = size - start;
    // A zero stays one even if upstream is not finite, as in skipped rows it must.
    row.map(out.at(start), [=](T x) { return x == 0 ? x : x * factor; }, in.at(start));
    if (labels == nullptr || labels[row.index] < 0) return;
    row.group.sync();
    if (row.is_leader())
      out.set(start + labels[row.index], label_gradient.get<T>(row.index) * factor);
  }
};

/// A top-k teacher as the dense method takes it: checked, and with every empty slot at id `vocab`.
struct CleanSlots {
  static constexpr bool scattered = true;

  Stored stored;
  Span row_weights;
  Index* ids;
  double* logprobs;

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    const bool counted = row_weights.get<T>(tile.row) != 0;
    for (Index i = tile.first; i < tile.first + tile.count; ++i) {
      Stored::Slot slot{-1, -infinity<double>()};
      if (counted) slot = stored.slot(RowId{tile.row, 0}, i);
      ids[tile.row * stored.k + i] = slot.id < 0 ? stored.vocab : slot.id;
      logprobs[tile.row * stored.k + i] = slot.logprob;
    }
  }
};

}  // namespace fusel::kernels
