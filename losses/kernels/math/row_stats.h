#pragma once
// The passes over a row that give its argmax and its entropy. row_program.h describes a Team.

#include <fusel/losses/kernels/math/divergences.h>
#include <fusel/losses/kernels/math/terms.h>

namespace fusel::kernels {

/// Combines f(z, t, column) over the row.
template <class Team, class V, class Combine, class F>
FUSEL_HD V row_reduce(Team& team, V identity, Combine combine, F f) {
  const V own = team.fold(identity, [=](V total, auto tile, const auto* z, const auto* t) {
    const auto term = [=](int k) { return f(z[k], t[k], Team::column(tile, k)); };
    return combine(total, tile.fold(identity, combine, term));
  });
  return team.all_reduce(own, identity, combine, [](auto, V total) { return total; });
}

/// A value and its column, which is exact in f32 because a vocabulary has at most 2²⁴.
template <class T>
struct Peak {
  T value, column;

  FUSEL_HD static Peak none() { return {-infinity<T>(), -1}; }
};

/// A tie goes to the lower column. So a row that is -inf throughout has a negative one.
struct HigherPeak {
  template <class T>
  FUSEL_HD Peak<T> operator()(Peak<T> a, Peak<T> b) const {
    const bool b_wins = (b.value > a.value) | ((b.value == a.value) & (b.column < a.column));
    return {b_wins ? b.value : a.value, b_wins ? b.column : a.column};
  }
  template <class T>
  FUSEL_HD Pair<Peak<T>> operator()(Pair<Peak<T>> a, Pair<Peak<T>> b) const {
    return {(*this)(a.first, b.first), (*this)(a.second, b.second)};
  }
};

template <class T, class Team>
FUSEL_HD Peak<T> row_peak(Team& team) {
  return row_reduce(team, Peak<T>::none(), HigherPeak{},
                    [](T z, T, int column) { return Peak<T>{z, T(column)}; });
}

/// With u = (z - max) / T, and others = Σ exp(u) over all columns but the one at `max`:
///
///   log_sum = log1p(others),   log q = u - log_sum
///   entropy = log_sum - Σ exp(u) · u / (1 + others)
///
/// Leaving that column's 1 out of the sum keeps all three exact for a confident row.
template <class T>
struct Entropy {
  T max, log_sum, value;

  FUSEL_HD Entropy(T max, T log_sum, T value) : max(max), log_sum(log_sum), value(value) {}
  /// `sums` has `others` and Σ exp(u) · u.
  FUSEL_HD Entropy(T max, Pair<T> sums)
      : max(max),
        log_sum(std::log1p(sums.first)),
        value(log_sum - sums.second / (1 + sums.first)) {}
};

template <class T, class Team>
FUSEL_HD Entropy<T> row_entropy(Team& team, Peak<T> peak, T inv_temperature) {
  const Pair<T> sums = row_reduce(team, Pair<T>{}, Add{}, [=](T z, T, int column) {
    const auto e = Prob<T>::from_log((z - peak.value) * inv_temperature);
    return Pair<T>{T(column) == peak.column ? e.log : e.value, e.times(e.log)};
  });
  return {peak.value, sums};
}

/// The extra passes for label smoothing and metrics. `Full` says that t is the teacher's.
template <class T, bool Full, class Team>
FUSEL_HD RowStats<T> row_stats(Team& team, const Objective& objective) {
  RowStats<T> stats;
  Peak<T> peak = Peak<T>::none();
  if (objective.metrics) {
    if constexpr (Full) {
      const Pair<Peak<T>> both = row_reduce(
          team, Pair<Peak<T>>{peak, peak}, HigherPeak{},
          [](T z, T t, int column) { return Pair<Peak<T>>{{z, T(column)}, {t, T(column)}}; });
      peak = both.first;
      stats.teacher_argmax = static_cast<int>(both.second.column);
    } else {
      peak = row_peak<T>(team);
    }
    stats.argmax = static_cast<int>(peak.column);
    stats.soft_entropy = stats.entropy = row_entropy(team, peak, T{1}).value;
    if (objective.inv_temperature != 1)
      stats.soft_entropy = row_entropy(team, peak, T(objective.inv_temperature)).value;
  }
  if (objective.smoothing > 0) {
    const T max = objective.metrics
                      ? peak.value
                      : row_reduce(team, -infinity<T>(), Larger{}, [](T z, T, int) { return z; });
    const Pair<T> finite = row_reduce(team, Pair<T>{}, Add{}, [=](T z, T, int) {
      return z == -infinity<T>() ? Pair<T>{} : Pair<T>{1, z - max};
    });
    stats.finite_columns = finite.first;
    stats.mean_logit = max + finite.second / finite.first;
  }
  return stats;
}

}  // namespace fusel::kernels
