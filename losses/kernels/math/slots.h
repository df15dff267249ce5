#pragma once
// The targets of a sparse loss are a label, a top k, or both. A few columns then matter one by one;
// these are the slots. This file has all that can be known of them without the rest of the row, and
// sparse_terms.h goes on from there.

#include <fusel/losses/kernels/math/repeats.h>
#include <fusel/losses/kernels/math/row_stats.h>
#include <fusel/losses/kernels/math/softmax_state.h>

namespace fusel::kernels {

/// The logs of the teacher's tail bin, of the Z that all its bins are divided by, and of what Z is
/// if the student has no tail. With P = Σ p over the slots:
///
///                            tail                     total       without_tail
///   Tail::drop               0                        1           1
///   renormalized             0                        P           P
///   bucket, tail given       exp(tail_logprob)        P + tail    P
///   bucket, tail inferred    max(1 - P, least_tail)   P + tail    P
template <class T>
struct TeacherBins {
  T tail = -infinity<T>(), total = 0, without_tail = 0;
};

template <class T>
struct SlotSums {
  T max;                          // of the student's logits, in all slots
  T label_logit = 0, others = 0;  // others = Σ exp(z - max) over the slots but the label's
  SoftmaxState<T> student;        // over the teacher's slots, at the soft term's temperature
  TeacherBins<T> teacher;
  bool has_teacher = false;  // Whether any of the teacher's slots is in use.
};

/// One row's slots, in memory that a group of threads shares. Slots [0, k) are the teacher's, and
/// slot k is the label's unless it is among them.
template <class T>
struct Slots {
  int k;
  SlotSums<T>* sums;
  T *logprob, *logit;  // `logprob` is summed over the slots of one id.
  int* id;             // It is -1 for an empty slot, and for a repeat of an earlier one.
  double* stored;      // These are the teacher's log-probabilities as it gave them.
  Repeats repeats;

  /// Once the slots are summarized, a loss needs only these first bytes, up to `stored`.
  static constexpr int summarized_bytes(int k) {
    return round_up(sizeof(SlotSums<T>) + (k + 1) * (2 * sizeof(T) + sizeof(int)), 16);
  }
  static constexpr int bytes(int k) {
    return summarized_bytes(k) + (k + 1) * (sizeof(double) + Repeats::words_per_id * sizeof(int));
  }

  FUSEL_HD Slots(std::byte* memory, int k)
      : k(k),
        sums(reinterpret_cast<SlotSums<T>*>(memory)),
        logprob(reinterpret_cast<T*>(sums + 1)),
        logit(logprob + k + 1),
        id(reinterpret_cast<int*>(logit + k + 1)),
        stored(reinterpret_cast<double*>(memory + summarized_bytes(k))),
        repeats{k + 1, reinterpret_cast<int*>(stored + k + 1)} {}

  /// ∂ / ∂ log q of a slot, which takes the place of its `logprob`.
  FUSEL_HD T& slope(int i) const { return logprob[i]; }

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

  /// Reads the teacher's slots and merges repeated ids. The student's logits are yet to come.
  template <class Group>
  FUSEL_HD void load(Group group, const RowLoss& args, RowId row) const {
    FUSEL_ROLLED
    for (int i = group.lane(); i <= k; i += group.lanes()) {
      const auto label =
          static_cast<int>(args.objective.hard_weight != 0 ? args.labels[row.batch] : -1);
      const auto slot =
          i < k ? args.top_k.slot(row, i) : TopKView::Slot{label, -infinity<double>()};
      id[i] = slot.id;
      stored[i] = slot.logprob;
    }
    repeats.find(group, id);
    FUSEL_ROLLED
    for (int i = group.lane(); i <= k; i += group.lanes()) {
      if (repeats.first(i) < i) id[i] = -1;
      logprob[i] = T(stored[i]);
      repeats.each_after(i, [&](int j) { logprob[i] = log_add_exp(logprob[i], T(stored[j])); });
    }
    group.sync();
  }

  /// `logit_of(i)` gives the student's logit in a slot that is in use.
  template <class Group, class F>
  FUSEL_HD void read_logits(Group group, F logit_of) const {
    FUSEL_ROLLED
    for (int i = group.lane(); i <= k; i += group.lanes())
      logit[i] = id[i] >= 0 ? logit_of(i) : -infinity<T>();
    group.sync();
  }

  /// Both of the above, for logits that lie in memory.
  template <class Group>
  FUSEL_HD void gather(Group group, const RowLoss& args, RowId row) const {
    load(group, args, row);
    read_logits(group, [&](int i) { return args.student.get<T>(row, id[i]); });
  }

  /// Fills `sums`, once the logits are there.
  template <class Group>
  FUSEL_HD void summarize(Group group, const RowLoss& args, RowId row) const {
    constexpr T none = -infinity<T>();
    SlotSums<T> found;
    found.max = logit[k];
    if (k > 0) {
      // These are the largest log p and the largest z. A NaN counts as 0, so that its row goes on.
      const Pair<T> best = reduce(group, k, Pair<T>{none, none}, Larger{}, [&](int i) {
        return Pair<T>{logprob[i] == logprob[i] ? logprob[i] : 0, logit[i]};
      });
      const T shift = finite_or_zero(best.second), rate = T(args.objective.inv_temperature);
      const auto term = [&](int i) { return std::exp((logit[i] - shift) * rate); };
      found.student = {best.second, reduce(group, k, T{0}, Add{}, term)};
      found.max = larger(best.second, found.max);
      found.has_teacher = best.first != none;
      if (found.has_teacher) found.teacher = teacher_bins(group, args, row, best.first);
    }
    if (args.objective.hard_weight != 0) {
      const Index label = args.labels[row.batch];
      const Pair<T> total = reduce(group, k + 1, Pair<T>{}, Add{}, [&](int i) {
        return id[i] == label ? Pair<T>{logit[i], 0}
                              : Pair<T>{0, std::exp(logit[i] - finite_or_zero(found.max))};
      });
      found.label_logit = total.first;
      found.others = total.second;
    }
    if (group.lane() == 0) *sums = found;
    group.sync();
  }

  /// The teacher's argmax, or -1 if every slot is empty. It must come before any slope is set.
  template <class Group>
  FUSEL_HD int likeliest(Group group) const {
    const auto peak_of = [&](int i) { return Peak<T>{logprob[i], T(id[i])}; };
    return static_cast<int>(reduce(group, k, Peak<T>::none(), HigherPeak{}, peak_of).column);
  }

 private:
  /// P is summed in f64, since 1 - P cancels. `max` is the largest log p.
  template <class Group>
  FUSEL_HD TeacherBins<T> teacher_bins(Group group, const RowLoss& args, RowId row, T max) const {
    if (args.objective.tail == Tail::drop) return {};
    double sum = 0;
    FUSEL_ROLLED
    for (int i = group.lane(); i < k; i += group.lanes()) sum += std::exp(stored[i] - max);
    sum = group.all(sum, Add{});
    const T log_mass = max + std::log(T(sum));
    if (args.objective.tail != Tail::bucket) return {-infinity<T>(), log_mass, log_mass};
    if (args.top_k.tail_logprob) {
      const T tail = args.top_k.tail_logprob[row].get<T>(0);
      return {tail, log_add_exp(log_mass, tail), log_mass};
    }
    const double mass = sum * std::exp(double{max});
    const double tail = larger(args.objective.least_tail, 1 - mass);
    return {std::log(T(tail)), std::log1p(T(mass + tail - 1)), log_mass};
  }
};

}  // namespace fusel::kernels
