#pragma once

#include <fusel/ops/kernels/lanes.h>
#include <fusel/tensor/kernels/generate.h>

namespace fusel::kernels {

/// Draws an id from each row of [rows, vocab] logits z, or gives -1 if they are not finite. With
/// E drawn from the exponential distribution for each id,
///
///   argmax(z / temperature - log E)
///
/// is a draw from the softmax, and so is the argmax over any subset from that subset. Top-p then
/// needs no sort, as in FlashInfer: if the likelier ids than the winner hold top_p of the mass, it
/// is outside the nucleus, and the argmax is taken again among those. That takes few rounds.
/// As in `transformers`, top-k comes before top-p, which takes its share of what is left, and min-p
/// after it.
struct Sample {
  Lanes logits, scores;              // The scores are a workspace of the same shape.
  Span kth;                          // [rows], or null: the least logit among the top k
  const Index *streams, *positions;  // [rows]: their sum decides the draws
  Index* out;
  double inv_temperature, top_p, log_min_p;
  bool greedy;

  template <class R, class T = typename R::Value>
  FUSEL_HD void row(R row) const {
    const Span z = logits[row.index], score = scores[row.index];
    const T max = row.reduce(-infinity<T>(), Larger{}, [](T v) { return v; }, z);
    const T factor = static_cast<T>(inv_temperature);
    const T least = kth ? kth.get<T>(row.index) : -infinity<T>(), cut = static_cast<T>(log_min_p);
    const auto mass_above = [&](T floor) {
      return row.sum(
          [=](T v) { return v <= floor || v < least ? 0 : fast_exp((v - max) * factor); }, z);
    };
    const T total = mass_above(-infinity<T>());

    const std::uint64_t stream =
        scramble(static_cast<std::uint64_t>(streams[row.index]) + positions[row.index]);
    row.map(
        score,
        [=, greedy = greedy](T v, Index id) {
          if (greedy) return v;
          if (v < least || (v - max) * factor < cut) return -infinity<T>();
          // A small E wins, so it is the small ones that must be fine-grained.
          const T uniform = (T(scramble(stream + id) >> 11) + T(0.5)) * T(0x1p-53);
          return (v - max) * factor - std::log(-std::log1p(-uniform));
        },
        z, ColumnNumbers{});

    Index winner = -1;
    for (T floor = -infinity<T>(); total > 0; floor = z.get<T>(winner)) {
      const T best = row.reduce(
          -infinity<T>(), Larger{}, [=](T v, T s) { return v > floor ? s : -infinity<T>(); }, z,
          score);
      const Index last = row.cols - 1;
      winner = row.reduce(
          last, [](Index a, Index b) { return a < b ? a : b; },
          [=](T v, T s, Index id) { return v > floor && s == best ? id : last; }, z, score,
          ColumnNumbers{});
      const T above = top_p < 1 ? mass_above(z.get<T>(winner)) : 0;
      if (above == 0 || above < static_cast<T>(top_p) * total) break;
    }
    if (row.is_leader()) out[row.index] = winner;
  }
};

}  // namespace fusel::kernels
