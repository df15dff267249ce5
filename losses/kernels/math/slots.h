#pragma once
// The sparse losses. A row has a few columns that matter one by one (the slots: the teacher's top k
// and the label) and a bulk that matters only through its logsumexp. So the loss is a small problem
// over the slots and one more bin, whose gradient the bulk shares out by its own softmax. Keeping
// the slots out of the bulk's sum is what stops q - 1 and the tail from cancelling.

#include <fusel/losses/kernels/math/divergences.h>
#include <fusel/losses/kernels/math/terms.h>

namespace fusel::kernels {

/// The columns outside the slots: their largest logit, and Σ exp(z - top) at each temperature.
template <class T>
struct Bulk {
  T top, soft_sum, hard_sum;
};

/// A bulk column's gradient is coef_soft * exp((z - top) / temperature) + coef_hard * exp(z - top)
/// - uniform.
template <class T>
struct Solution {
  T hard_loss = 0, soft_loss = 0;
  T coef_soft = 0, coef_hard = 0, uniform = 0;
};

/// One row's slots, in memory that a group of threads shares. Slots [0, k) are the teacher's, and
/// slot k is the label's unless it is among them.
template <class T>
struct Slots {
  int k;
  double* stored;  // the teacher's log-probabilities as given
  T *logprob, *logit, *gradient;
  int *stored_id, *id;  // `id` is -1 for an empty slot, and for all but the first of an id

  static constexpr std::size_t bytes(int k) {
    return round_up((k + 1) * static_cast<Index>(16 + 3 * sizeof(T)), 16);
  }

  FUSEL_HD Slots(void* memory, int k)
      : k(k),
        stored(static_cast<double*>(memory)),
        logprob(reinterpret_cast<T*>(stored + k + 1)),
        logit(logprob + k + 1),
        gradient(logit + k + 1),
        stored_id(reinterpret_cast<int*>(gradient + k + 1)),
        id(stored_id + k + 1) {}

  /// Calls f(i) for this lane's share of the slots in use among the first `count`.
  template <class Group, class F>
  FUSEL_HD void each(Group group, int count, F f) const {
    FUSEL_ROLLED
    for (int i = group.lane(); i < count; i += group.lanes()) {
      if (id[i] >= 0) f(i);
    }
  }

  template <class Group, class V, class Combine, class F>
  FUSEL_HD V reduce(Group group, int count, V total, Combine combine, F f) const {
    each(group, count, [&](int i) { total = combine(total, f(i)); });
    return group.all(total, combine);
  }

  /// Reads the teacher's slots and merges repeated ids. `logit_of(i, id)` gives the student's.
  template <class Group, class F>
  FUSEL_HD void load(Group group, const RowLoss& args, RowId row, F logit_of) const {
    FUSEL_ROLLED
    for (int i = group.lane(); i <= k; i += group.lanes()) {
      const auto label =
          static_cast<int>(args.objective.hard_weight != 0 ? args.labels[row.batch] : -1);
      const auto slot =
          i < k ? args.top_k.slot(row, i) : TopKView::Slot{label, -infinity<double>()};
      stored_id[i] = slot.id;
      stored[i] = slot.logprob;
    }
    group.sync();
    FUSEL_ROLLED
    for (int i = group.lane(); i <= k; i += group.lanes()) {
      const int own = stored_id[i];
      const T z = own >= 0 ? logit_of(i, own) : 0;  // on its way during the search
      int duplicates = 0;
      for (int j = 0; j < k; ++j) duplicates += stored_id[j] == own;
      id[i] = own;
      logprob[i] = T(stored[i]);
      FUSEL_ROLLED
      for (int j = 0; own >= 0 && duplicates > (i < k ? 1 : 0) && j < k; ++j) {
        if (j == i || stored_id[j] != own) continue;
        if (j < i) id[i] = -1;
        logprob[i] = log_add_exp(logprob[i], T(stored[j]));
      }
      logit[i] = id[i] >= 0 ? z : -infinity<T>();
      gradient[i] = 0;
    }
    group.sync();
  }

  /// Sets the slots' gradients, without the softcap's part, and returns the rest.
  template <class Group>
  FUSEL_HD Solution<T> solve(Group group, const RowLoss& args, const RowContext<T>& context,
                             Bulk<T> bulk, RowStats<T> stats) const {
    const T top = reduce(group, k + 1, bulk.top, Larger{}, [&](int i) { return logit[i]; });
    Solution<T> solution;
    if (args.objective.hard_weight != 0) add_hard(group, args, context, bulk, top, stats, solution);
    if (k > 0) add_soft(group, args, context, bulk, top, solution);
    return solution;
  }

 private:
  template <class Group>
  FUSEL_HD void add_hard(Group group, const RowLoss& args, const RowContext<T>& context,
                         Bulk<T> bulk, T top, RowStats<T> stats, Solution<T>& solution) const {
    const Pair<T> found = reduce(group, k + 1, Pair<T>{}, Add{}, [&](int i) {
      return id[i] == context.label ? Pair<T>{0, logit[i]} : Pair<T>{std::exp(logit[i] - top), 0};
    });
    const T bulk_unit = std::exp(bulk.top - top), label_logit = found.second;
    const T others = found.first + bulk_unit * bulk.hard_sum;
    const T total = others + std::exp(label_logit - top);
    const Hard<T> hard(args.objective, top,
                       label_logit == top ? std::log1p(others) : std::log(total), label_logit,
                       stats);
    const T factor = context.factor * T(args.objective.hard_weight);
    each(group, k + 1, [&](int i) {
      const T q = std::exp(logit[i] - top) / total;
      const T own = id[i] == context.label
                        ? (hard.coef_q - 1) * q + (1 - hard.coef_label) - others / total
                        : hard.coef_q * q;
      gradient[i] += factor * (own - (logit[i] == -infinity<T>() ? 0 : hard.uniform));
    });
    solution.hard_loss = hard.loss + 0 * total;  // a NaN anywhere in the row shows
    solution.coef_hard = factor * hard.coef_q * bulk_unit / total;
    solution.uniform = factor * hard.uniform;
  }

  /// The log of the teacher's tail bin, and what to subtract from all its log-probabilities. In
  /// f64, since 1 - P cancels.
  template <class Group>
  FUSEL_HD Pair<T> teacher_bins(Group group, const RowLoss& args, RowId row, T top,
                                bool has_tail) const {
    if (args.objective.tail == Tail::drop) return {-infinity<T>(), 0};
    double sum = 0;
    FUSEL_ROLLED
    for (int i = group.lane(); i < k; i += group.lanes()) sum += std::exp(stored[i] - top);
    sum = group.all(sum, Add{});
    const T log_mass = top + std::log(T(sum));
    if (!has_tail) return {-infinity<T>(), log_mass};
    if (args.top_k.tail_logprob) {
      const T tail = args.top_k.tail_logprob[row].get<T>(0);
      return {tail, log_add_exp(log_mass, tail)};
    }
    const double mass = sum * std::exp(double{top});
    const double least = args.objective.divergence == Divergence::reverse_kl ? 0x1p-24 : 0;
    const double tail = larger(least, 1 - mass);
    return {std::log(T(tail)), std::log1p(T(mass + tail - 1))};
  }

  template <class Group>
  FUSEL_HD void add_soft(Group group, const RowLoss& args, const RowContext<T>& context,
                         Bulk<T> bulk, T top, Solution<T>& solution) const {
    constexpr T none = -infinity<T>();
    const Objective& objective = args.objective;
    const auto cooled = [&](T z) { return (z - top) * T(objective.inv_temperature); };
    const Pair<T> best = reduce(group, k, Pair<T>{none, none}, Larger{}, [&](int i) {
      return Pair<T>{logprob[i] == logprob[i] ? logprob[i] : 0, cooled(logit[i])};
    });
    const T rest = log_add_exp(cooled(bulk.top) + std::log(bulk.soft_sum), cooled(logit[k]));
    const T tail = objective.tail == Tail::renormalize_both ? none : rest;
    const T shift = finite_or_zero(larger(best.second, tail));
    const T stored_sum =
        reduce(group, k, T{0}, Add{}, [&](int i) { return std::exp(cooled(logit[i]) - shift); });
    const T log_sum = std::log(stored_sum + std::exp(tail - shift));
    const T poison = 0 * (bulk.soft_sum + stored_sum + std::exp(rest));  // a NaN anywhere shows
    solution.soft_loss = poison;
    if (best.first == none) return;  // no slot

    const Pair<T> teacher = teacher_bins(group, args, context.id, best.first,
                                         objective.tail == Tail::bucket && tail != none);
    const auto prob = [](T log) { return Prob<T>{std::exp(log), log, log == -infinity<T>()}; };
    const auto q_of = [&](T z) { return prob((z - shift) - log_sum); };
    const auto term = [&](T logprob, Prob<T> q) {
      Term<T> result{};
      const Prob<T> p = prob(logprob - teacher.second);
      with_divergence<T>(objective.divergence, objective.beta, [&](auto f) { result = f(p, q); });
      return Pair<T>{result.value + 0 * p.value, result.slope};
    };

    const T factor = context.factor * T(objective.soft_weight * objective.inv_temperature);
    const Pair<T> tail_term = term(teacher.first, q_of(tail));
    const Pair<T> total = tail_term + reduce(group, k, Pair<T>{}, Add{}, [&](int i) {
                            const Pair<T> own = term(logprob[i], q_of(cooled(logit[i])));
                            logprob[i] = own.second;  // the slope, for the gradient below
                            return own;
                          });
    const T tail_gradient = factor * (tail_term.second - q_of(tail).value * total.second);
    const auto share = [&](T z) {
      return tail == none ? 0 : tail_gradient * std::exp(cooled(z) - tail);
    };
    each(group, k + 1, [&](int i) {
      gradient[i] += i == k ? share(logit[i])
                            : factor * (logprob[i] - q_of(cooled(logit[i])).value * total.second);
    });
    solution.soft_loss += total.first;
    solution.coef_soft = share(bulk.top);
  }
};

}  // namespace fusel::kernels
