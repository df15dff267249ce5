#pragma once
// The small kernels around the row loss.

#include <fusel/losses/kernels/row_loss.h>

#ifdef __CUDACC__
#include <cub/warp/warp_scan.cuh>
#endif

namespace fusel::kernels {

/// Gives each row its final label and weight, and finds the factor of the reduction:
///
///   row_labels[i], row_weights[i] = labels[j], weights[j]    with j = i + 1 under `shift`, else i
///   row_weights[i] = 0  if that label is ignore_index, or j would start the next sequence
///   scale = 1 / divisor, or 0 if no row counts
///
/// A bad label or weight raises a fault and makes the row's weight NaN, so the loss shows it too.
/// The grid is [1, rows]: one group takes the whole batch, so the sums need no second launch.
struct MaskRows {
  static constexpr bool scattered = true;

  Span labels, weights;  // Each is contiguous or null.
  Index ignore_index, vocab;
  Index shifted_length;  // This is a sequence's length under `shift`, and otherwise 0.
  double divisor;        // A negative one stands for the sum of the weights.
  Span device_divisor;   // Unless it is null, it takes the place of `divisor`.
  ErrorFlag fault, weight_fault, divisor_fault, zero_divisor_fault;

  Index* row_labels;
  Span row_weights, count, weight_sum, scale;

  template <class R, class T = typename R::Value>
  FUSEL_HD void row(R row) const {
    constexpr int at_once = 8;  // This many of a lane's loads are in flight together.
    const int lanes = row.group.lanes(), rows = static_cast<int>(row.cols);
    const auto length = static_cast<int>(shifted_length);
    Pair<double> sums{};
    for (int first = row.group.lane(); first < rows; first += at_once * lanes) {
      const int count = smaller(at_once, (rows - first + lanes - 1) / lanes);
      std::array<Index, at_once> label{};
      std::array<T, at_once> weight{};
      if (labels) label = Tile<Index, at_once>{0, 0, count}.load(labels.at(first, lanes));
      if (weights) weight = Tile<T, at_once>{0, 0, count}.load(weights.at(first, lanes));
      FUSEL_UNROLLED
      for (int k = 0; k < at_once; ++k) {
        if (k >= count) continue;
        // With a shift each row takes from the next, and a sequence's last takes nothing.
        const int from = first + k * lanes;
        const bool wraps = length > 0 && from % length == 0;
        const int to = wraps ? from + length - 1 : from - (length > 0 ? 1 : 0);
        const bool skipped = wraps || (labels && label[k] == ignore_index);
        const T own = settle<T>(to, labels ? label[k] : -1, skipped ? 0 : weights ? weight[k] : 1);
        sums = sums + Pair<double>{own != 0 ? 1.0 : 0.0, own};
      }
    }
    sums = row.group.all(sums, Add{});
    if (!row.is_leader()) return;
    count.set(0, sums.first);
    weight_sum.set(0, sums.second);
    const double denominator = device_divisor ? device_divisor.get<double>(0)
                               : divisor < 0  ? sums.second
                                              : divisor;
    const bool out_of_range =
        device_divisor && denominator != 0 && !(denominator >= 1e-30 && denominator <= 1e30);
    const bool divides_by_zero = denominator == 0 && sums.first > 0;
    if (out_of_range) divisor_fault.raise(denominator);
    if (divides_by_zero) zero_divisor_fault.raise(sums.first);
    scale.set(0, out_of_range || divides_by_zero ? not_a_number<double>()
                 : denominator == 0              ? 0
                                                 : 1 / denominator);
  }

  /// Checks and stores one row's label and weight, and returns the weight.
  template <class T>
  FUSEL_HD T settle(int row, Index label, T weight) const {
    if (!(weight >= 0 && weight < infinity<T>())) {
      weight_fault.raise(weight);
      weight = not_a_number<T>();
    }
    if (labels && weight != 0 && (label < 0 || label >= vocab)) {
      fault.raise(static_cast<double>(label), vocab);
      weight = not_a_number<T>();
      label = 0;
    }
    row_labels[row] = weight == 0 ? -1 : label;
    return static_cast<T*>(row_weights.data)[row] = weight;
  }
};

/// The sum of the counts of the lower threads in a row's group, which on the CPU has one thread.
FUSEL_HD int exclusive_sum([[maybe_unused]] int count) {
  int sum = 0;
#ifdef __CUDA_ARCH__
  // cub::BlockScan needs the size of the block at compile time, and ours depends on the row.
  __shared__ cub::WarpScan<int>::TempStorage scratch[32];
  __shared__ int totals[32];
  const unsigned warp = threadIdx.x / 32;
  __syncthreads();  // The last call may still be reading.
  cub::WarpScan<int>(scratch[warp]).ExclusiveSum(count, sum);
  if (threadIdx.x % 32 == 31) totals[warp] = sum + count;
  __syncthreads();
  for (unsigned lower = 0; lower < warp; ++lower) sum += totals[lower];
#endif
  return sum;
}

/// Partitions the row numbers by a prefix sum: order[0, counted) lists the counted rows in rising
/// order, and the skipped ones fill `order` backwards from its end. It also gathers all that the
/// host must know into `summary`, so that one copy fetches it. The grid is [1, rows].
struct PackRows {
  enum Summary : std::uint8_t { counted, max_weight, scale, size };

  Span row_weights, mean_scale;
  Index* order;
  double* summary;
  Index expected;  // This is the count that the host assumes, or -1.
  ErrorFlag fault;

  template <class R, class T = typename R::Value>
  FUSEL_HD void row(R row) const {
    constexpr int width = 8;
    Index placed = 0;
    T most = 0;
    for (Index start = 0; start < row.cols; start += row.group.lanes() * width) {
      const Index first = start + row.group.lane() * width;
      const auto count =
          static_cast<int>(smaller<Index>(width, larger<Index>(row.cols - first, 0)));
      const Tile<T, width> tile{0, first, count};
      std::array<T, width> weight{};
      if (count > 0) weight = tile.load(row_weights);
      const int own = tile.fold(0, Add{}, [&](int k) { return weight[k] != 0 ? 1 : 0; });
      Index ahead = placed + exclusive_sum(own);
      placed += row.group.all(own, Add{});
      FUSEL_UNROLLED
      for (int k = 0; k < width; ++k) {
        if (k >= count) continue;
        order[weight[k] != 0 ? ahead++ : row.cols - 1 - (first + k - ahead)] = first + k;
        most = larger(most, weight[k]);
      }
    }
    most = row.group.all(most, Larger{});
    if (expected >= 0 && placed != expected) {
      // The host's chunks are wrong, so no later kernel may take a row for a counted one.
      fault.raise(static_cast<double>(placed), expected);
      row.map(row_weights, [] { return T{0}; });
    }
    if (!row.is_leader()) return;
    summary[counted] = static_cast<double>(placed);
    summary[max_weight] = most;
    summary[scale] = mean_scale.get<double>(0);
  }
};

/// out[s] = Σ over the batch of report[s, row], times `scale` for the three terms of the loss. The
/// sum is in f64 and in a fixed order. The grid is [statistics, rows], and a null `out` is skipped.
struct Totals {
  Span report, scale;
  std::array<Span, statistics> out;

  template <class R, class T = typename R::Value>
  FUSEL_HD void row(R row) const {
    if (!out[row.index]) return;
    const double total =
        row.reduce(0.0, Add{}, [](T x) { return double{x}; }, report.at(row.index * row.cols));
    if (row.is_leader())
      out[row.index].set(0, row.index <= soft ? total * scale.get<double>(0) : total);
  }
};

/// to[row] = from[row] * factors[row], for the rows of a chunk. One side is indexed by batch row
/// and the other by chunk row, so this is a gather or a scatter. Without `from` it writes zeros.
/// The grid is [chunk rows, columns].
struct MoveRows {
  Chunk chunk;
  RowSpans from, to;
  Span factors{};

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    const RowId id = chunk[tile.row];
    if (!from) return tile.map(to[id], [] { return T{0}; });
    const T factor = factors ? factors.get<T>(tile.row) : 1;
    tile.map(to[id], [=](T x) { return x * factor; }, from[id]);
  }
};

/// out = in * upstream, over `size` elements in runs of the grid's width. The upstream is usually
/// 1, but the host cannot know that without waiting. So the kernel looks, and if it works in place
/// it then touches no other memory.
struct Rescale {
  Span in, out;
  Span upstream;  // It has an entry for each run, or a stride of 0.
  Index size;
  // If these are set, each run is a row of bf16 logits. The label's entry is the largest of its row
  // and nearly the same in every row, so a second rounding of it would not average out. It is
  // computed again from its f32 value.
  const Index* labels = nullptr;
  Span label_gradient{};

  template <class R, class T = typename R::Value>
  FUSEL_HD void row(R row) const {
    const T factor = upstream.get<T>(row.index);
    if (factor == 1 && in.data == out.data) return;
    const Index start = row.index * row.cols;
    if (row.cols > size - start) row.cols = size - start;
    // A skipped row's zeros must stay zero even if the upstream is not finite.
    row.map(out.at(start), [=](T x) { return x == 0 ? x : x * factor; }, in.at(start));
    if (labels == nullptr || labels[row.index] < 0) return;
    row.group.sync();
    if (row.is_leader())
      out.set(start + labels[row.index], label_gradient.get<T>(row.index) * factor);
  }
};

/// Copies a top k into [rows, K] arrays for Method::dense. Ids are checked, and every empty slot
/// gets the id `vocab` and the log-probability -inf.
struct CleanSlots {
  static constexpr bool scattered = true;

  TopKView top_k;
  Span row_weights;
  Index* ids;
  double* logprobs;

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    const bool counted = row_weights.get<T>(tile.row) != 0;
    for (Index i = tile.first; i < tile.first + tile.count; ++i) {
      TopKView::Slot slot{-1, -infinity<double>()};
      if (counted) slot = top_k.slot(RowId{tile.row, 0}, i);
      ids[tile.row * top_k.k + i] = slot.id < 0 ? top_k.vocab : slot.id;
      logprobs[tile.row * top_k.k + i] = slot.logprob;
    }
  }
};

}  // namespace fusel::kernels
