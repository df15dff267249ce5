#pragma once

#include <fusel/ops/kernels/lanes.h>
#include <fusel/tensor/kernels/generate.h>

namespace fusel::kernels {

/// Draws an id from each row of [rows, vocab] logits z, or gives -1 if they are not finite. With
/// E drawn from the exponential distribution for each id,
///
///   argmax(z - temperature · log E)
///
/// is a draw from the softmax, and so is the argmax over any subset from that subset. Top-p then
/// needs no sort, as in FlashInfer: if the likelier ids than the winner hold top_p of the mass, it
/// is outside the nucleus, and the argmax is taken again among those. That takes few rounds.
/// As in `transformers`, top-k comes before top-p, which takes its share of what is left, and min-p
/// after it.
struct Sample {
  Lanes logits;
  Span kth;              // [rows], or null: the least logit among the top k
  const Index* streams;  // [rows]: they decide the draws
  Index* out;
  double temperature, top_p, log_min_p;

  template <class T>
  struct Candidate {
    T score;
    std::conditional_t<sizeof(T) == 4, int, Index> id;
  };

  /// log E. A small E wins, so it is the small ones that must be fine-grained.
  template <class T>
  FUSEL_HD static T log_exponential(std::uint64_t bits) {
    const T u = (T(static_cast<Index>(bits >> 11)) + T(0.5)) * T(0x1p-53);
    const T series = u * (1 + u * (T(1. / 2) + u * (T(1. / 3) + u * T(1. / 4))));
    return fast_log_of_normal(u < T(1. / 32) ? series
                                             : -fast_log_of_normal(larger(1 - u, T(0x1p-53))));
  }

  template <class R, class T = typename R::Value>
  FUSEL_HD void row(R row) const {
    using Best = Candidate<T>;
    const Span z = logits[row.index];
    const T none = -infinity<T>(), heat = static_cast<T>(temperature);
    const bool nucleus = heat > 0 && top_p < 1, cuts = heat > 0 && log_min_p > none;
    const T max = nucleus || cuts ? row.reduce(none, Larger{}, [](T v) { return v; }, z) : 0;
    const T least = kth ? kth.get<T>(row.index) : none;
    const T lowest = cuts ? larger(least, max + heat * static_cast<T>(log_min_p)) : least;
    const auto mass_above = [&](T floor) {
      return row.sum([=, rate = 1 / heat](
                         T v) { return v <= floor || v < least ? 0 : fast_exp((v - max) * rate); },
                     z);
    };
    const T enough = nucleus ? static_cast<T>(top_p) * mass_above(none) : 0;
    const std::uint64_t stream = scramble(static_cast<std::uint64_t>(streams[row.index]));

    for (T floor = none;;) {
      const Best best = row.reduce(
          Best{none, 0},
          [](Best a, Best b) {
            return a.score > b.score || (a.score == b.score && a.id < b.id) ? a : b;
          },
          [=](T v, Index id) {
            const T noise = heat > 0 ? heat * log_exponential<T>(scramble(stream + id)) : 0;
            const T score = v <= floor || v < lowest ? none : v - noise;
            return Best{v < infinity<T>() ? score : infinity<T>(), static_cast<int>(id)};
          },
          z, ColumnNumbers{});
      const bool finite = std::abs(best.score) < infinity<T>();
      floor = z.get<T>(best.id);
      const T above = finite && nucleus ? mass_above(floor) : 0;
      if (above > 0 && above >= enough) continue;
      if (row.is_leader()) out[row.index] = finite ? best.id : -1;
      return;
    }
  }
};

}  // namespace fusel::kernels
