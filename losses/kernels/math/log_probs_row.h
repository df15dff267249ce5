#pragma once
// The row program of log_probs(). row_program.h describes a Team.

#include <fusel/losses/kernels/math/slots.h>

namespace fusel::kernels {

/// Two passes give q = softmax(z / T) and its entropy H. Forward then stores log q at the ids.
/// Backward has their upstream gradients, whose sum at column j is G[j], and the entropy's, h:
///
///   T · ∂ / ∂z[j] = G[j] - q[j] · Σ G - h · q[j] · (log q[j] + H)
///
/// It writes that to every column as if G were 0, and then patches the ids. There the first two
/// terms are formed as G[j] (1 - q[j]) - q[j] (Σ G - G[j]), which does not cancel as q[j] nears 1.
template <class T, class Team>
FUSEL_HD void log_probs_row(Team& team, const RowLoss& args, RowId row, Slots<T> slots) {
  const auto group = team.group();
  const int k = slots.k;
  const Span values = args.log_probs.values.at(row.batch * k), entropy = args.log_probs.entropy;
  FUSEL_ROLLED
  for (int i = group.lane(); i < k; i += group.lanes()) {
    const auto [id, nan_if_bad] = args.top_k.slot(row, i);  // A good id comes with a 0.
    slots.id[i] = id;
    slots.logit[i] = id >= 0 ? args.student.get<T>(row, id) + T(nan_if_bad) : 0;
    slots.gradient[i] = id >= 0 && args.gradient ? values.get<T>(i) + T(nan_if_bad) : 0;
  }
  group.sync();
  team.await();

  const T inv_temperature = T(args.objective.inv_temperature), weight = args.weight<T>(row);
  const Peak<T> peak = row_peak<T>(team);
  const Entropy<T> found = row_entropy(team, peak, inv_temperature);
  const auto log_q = [=](T z) { return (z - peak.value) * inv_temperature - found.log_sum; };
  if (!args.gradient) {
    slots.each(group, k, [&](int i) {
      if (team.owns(slots.id[i])) values.set(i, weight * log_q(slots.logit[i]));
    });
    if (!team.reports()) return;
    args.log_probs.argmax[row.batch] = static_cast<Index>(larger<T>(peak.column, 0));
    if (entropy) entropy.set(row.batch, weight * found.value);
    return;
  }

  const T factor = weight * T(args.factor) * inv_temperature;
  const T h = entropy ? entropy.get<T>(row.batch) : 0;
  const T total = slots.reduce(group, k, T{0}, Add{}, [&](int i) { return slots.gradient[i]; });
  const auto without_own = [=](T z, T others) {
    const auto q = Prob<T>::from_log(log_q(z));
    return -factor * q.times(others + h * (q.log + found.value));
  };
  const GradCorrections<T> corrections{.inverse_cap = inverse_cap<T>(args.student)};
  team.write([](T, T) { return T{0}; }, [=](T z, T) { return without_own(z, total); }, corrections);
  group.sync();
  slots.each(group, k, [&](int i) {
    if (!team.owns(slots.id[i])) return;
    T own = 0, others = 0;  // Repeats of an id all store the same value.
    FUSEL_ROLLED
    for (int j = 0; j < k; ++j) {
      const bool same = slots.id[j] == slots.id[i];
      own += same ? slots.gradient[j] : 0;
      others += same ? 0 : slots.gradient[j];
    }
    const T z = slots.logit[i];
    const T gradient = without_own(z, others) - factor * own * std::expm1(log_q(z));
    team.patch(slots.id[i], corrections.through_cap(gradient, z));
  });
}

}  // namespace fusel::kernels
