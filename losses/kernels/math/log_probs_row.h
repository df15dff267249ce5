#pragma once
// The row program of log_probs(). row_program.h describes a Team.

#include <fusel/losses/kernels/math/slots.h>

namespace fusel::kernels {

/// With q = softmax(z / T) and its entropy H known, forward stores log q at the ids. Backward has
/// their upstream gradients, whose sum at column j is G[j], and the entropy's, h:
///
///   T · ∂ / ∂z[j] = G[j] - q[j] · Σ G - h · q[j] · (log q[j] + H)
///
/// It writes that to every column as if G were 0, and then patches the ids. There the first two
/// terms are formed as G[j] (1 - q[j]) - q[j] (Σ G - G[j]), which does not cancel as q[j] nears 1.
/// Σ G is in f64 for the same reason. A bad id's `stored` is NaN, and a good one's is 0.
template <class T, class Team>
FUSEL_HD void finish_log_probs(Team& team, const RowLoss& args, RowId row, Slots<T> slots,
                               Entropy<T> found, int argmax) {
  const auto group = team.group();
  const int k = slots.k;
  const LogProbsView& view = args.log_probs;
  const T inv_temperature = T(args.objective.inv_temperature), weight = args.weight<T>(row);
  const auto log_q = [=](T z) { return (z - found.max) * inv_temperature - found.log_sum; };
  if (view.values) {
    FUSEL_ROLLED
    for (int i = group.lane(); i < k; i += group.lanes()) {
      const int first = slots.repeats.first(i);
      if (slots.id[first] < 0 || !team.owns(slots.id[first])) continue;
      view.values.set(row.batch * k + i, weight * log_q(slots.logit[first] + T(slots.stored[i])));
    }
    if (team.reports()) view.argmax[row.batch] = argmax < 0 ? 0 : argmax;
    if (team.reports() && view.entropy) view.entropy.set(row.batch, weight * found.value);
  }
  if (!args.gradient) return;

  const auto upstream = [&](int i) {
    return (view.grad_values ? view.grad_values.get<T>(row.batch * k + i) : 1) + T(slots.stored[i]);
  };
  const double total = slots.reduce(group, k, 0.0, Add{}, [&](int i) {
    slots.slope(i) = upstream(i);
    slots.repeats.each_after(i, [&](int j) { slots.slope(i) += upstream(j); });
    return double{slots.slope(i)};
  });
  const T factor = weight * T(args.factor) * inv_temperature;
  const T h = view.grad_entropy ? view.grad_entropy.get<T>(row.batch) : 0;
  const auto without_own = [=](T z, T others) {
    const auto q = Prob<T>::from_log(log_q(z));
    return -factor * q.times(others + h * (q.log + found.value));
  };
  const GradCorrections<T> corrections{.inverse_cap = inverse_cap<T>(args.student)};
  team.write([](T, T) { return Term<T>{}; }, true,
             [=, all = T(total)](T z, T) { return without_own(z, all); }, corrections);
  group.sync();
  slots.each(group, k, [&](int i) {
    if (!team.owns(slots.id[i])) return;
    const T z = slots.logit[i], own = slots.slope(i);
    const T gradient = without_own(z, T(total - own)) - factor * own * std::expm1(log_q(z));
    team.patch(slots.id[i], corrections.through_cap(gradient, z));
  });
}

/// One pass finds the argmax, and another the normaliser and the entropy.
template <class T, class Team>
FUSEL_HD void log_probs_row(Team& team, const RowLoss& args, RowId row, Slots<T> slots) {
  slots.gather(team.group(), args, row);
  team.await();
  const Peak<T> peak = row_peak<T>(team);
  const Entropy<T> found = row_entropy(team, peak, T(args.objective.inv_temperature));
  finish_log_probs(team, args, row, slots, found, static_cast<int>(peak.column));
}

}  // namespace fusel::kernels
