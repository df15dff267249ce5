#pragma once
// The two terms of a sparse loss. Outside its slots a row matters only through its logsumexp. So
// the loss is a small problem over k + 1 slots and one more bin, and that bin's gradient is shared
// out over the rest of the row in proportion to exp(z).
//
// The slots are kept out of the sum over the rest. Otherwise q[label] - 1 and the student's tail
// 1 - Σ q would be differences of nearly equal numbers just when the student is good.

#include <fusel/losses/kernels/math/slots.h>

namespace fusel::kernels {

/// The columns outside the slots: their largest logit, and Σ exp((z - max) / T) at the soft term's
/// T and at 1.
template <class T>
struct RestOfRow {
  T max, soft_sum, hard_sum;
};

/// With others = Σ exp(z - max) over all columns but the label, and total = others plus the label's
/// own, 1 - q[label] is others / total. That form does not cancel for a confident row, and neither
/// does log(total) = log1p(others) when the label has the largest logit.
template <class T>
class SparseHard {
 public:
  T loss = 0;
  T coef_rest = 0, uniform = 0;  // Outside the slots, ∂ = coef_rest · exp(z - rest.max) - uniform.

  FUSEL_HD SparseHard(const Objective& objective, T factor, const SlotSums<T>& slots,
                      RestOfRow<T> rest, RowStats<T> stats) {
    if (objective.hard_weight == 0) return;
    factor_ = factor * T(objective.hard_weight);
    max_ = larger(rest.max, slots.max);
    const T rest_unit = std::exp(rest.max - max_);
    others_ = slots.others * std::exp(slots.max - max_) + rest_unit * rest.hard_sum;
    total_ = others_ + std::exp(slots.label_logit - max_);
    const T log_total = slots.label_logit == max_ ? std::log1p(others_) : std::log(total_);
    hard_ = {objective, max_, log_total, slots.label_logit, stats};
    loss = hard_.loss + 0 * total_;  // The product carries any NaN of the row.
    coef_rest = factor_ * hard_.coef_q * rest_unit / total_;
    uniform = factor_ * hard_.uniform;
  }

  FUSEL_HD T slot_gradient(T z, bool is_label) const {
    if (factor_ == 0) return 0;
    const T q = std::exp(z - max_) / total_;
    const T own = is_label ? (hard_.coef_q - 1) * q + (1 - hard_.coef_label) - others_ / total_
                           : hard_.coef_q * q;
    return factor_ * (own - (z == -infinity<T>() ? 0 : hard_.uniform));
  }

 private:
  Hard<T> hard_;
  T factor_ = 0, max_ = 0, others_ = 0, total_ = 1;
};

/// The divergence over k + 1 bins: the teacher's slots, and a tail for all other columns. With
/// u = (z - max) / T, the student's bins are a softmax over
///
///   u[i] for each slot i,   and   u_tail = logsumexp(u over all other columns)
///
/// where Tail::renormalize_both leaves the tail out. A label that is not among the teacher's ids
/// lies in slot k, and belongs to the tail. The functor gives each bin's term and slope s, so
///
///   loss = Σ term,   ∂loss / ∂u[bin] = s[bin] - q[bin] · Σ s
///
/// and a column j of the tail gets the share exp(u[j] - u_tail) of the tail's gradient.
template <class T>
class SparseSoft {
 public:
  T loss = 0;

  /// This sets the slots' slopes.
  template <class Group>
  FUSEL_HD SparseSoft(Group group, const Objective& objective, T factor, Slots<T> slots,
                      RestOfRow<T> rest) {
    if (slots.k == 0) return;
    const SlotSums<T>& sums = *slots.sums;
    rate_ = T(objective.inv_temperature);
    max_ = larger(rest.max, sums.max);
    const T outside =
        log_add_exp(tempered(rest.max) + std::log(rest.soft_sum), tempered(slots.logit[slots.k]));
    const T tail = objective.tail == Tail::renormalize_both ? none : outside;
    // Without the tail the largest bin may lie far below u = 0, so the softmax has its own shift.
    const T best = tempered(sums.student.max), shift = finite_or_zero(larger(best, tail));
    const T in_slots = sums.student.sum_exp * std::exp(best - shift);
    const T sum = in_slots + std::exp(tail - shift), log_sum = std::log(sum);
    loss = 0 * (rest.soft_sum + in_slots + std::exp(outside));  // This carries any NaN of the row.
    if (!sums.has_teacher) return;

    best_logit_ = finite_or_zero(sums.student.max);
    best_log_q_ = (best - shift) - log_sum;
    const T log_total = tail == none ? sums.teacher.without_tail : sums.teacher.total;
    const auto term = [&](T logprob, Prob<T> q) {
      Term<T> result{};
      const Prob<T> p = prob(logprob - log_total);
      with_divergence<T, PreciseMixture<T>>(objective.divergence, objective.beta,
                                            [&](auto f) { result = f(p, q); });
      return Pair<T>{result.value + 0 * p.value, result.slope};
    };
    const Prob<T> q_tail = prob((tail - shift) - log_sum);
    const Pair<T> of_tail = term(tail == none ? none : sums.teacher.tail, q_tail);
    const Pair<T> of_slots = slots.reduce(group, slots.k, Pair<T>{}, Add{}, [&](int i) {
      const Pair<T> own = term(slots.logprob[i], q_of(slots.logit[i]));
      slots.slope(i) = own.second;
      return own;
    });
    loss += of_tail.first + of_slots.first;
    slopes_ = of_tail.second + of_slots.second;
    factor_ = factor * T(objective.soft_weight * objective.inv_temperature);
    tail_ = tail;
    // This is s - q · Σ s, in a form that does not cancel when the tail holds nearly all of q.
    tail_gradient_ = factor_ * (of_tail.second * in_slots / sum - q_tail.value * of_slots.second);
  }

  /// The gradient of a column that is not among the teacher's.
  FUSEL_HD T share_of_tail(T z) const {
    return tail_ == none ? 0 : tail_gradient_ * std::exp(tempered(z) - tail_);
  }
  FUSEL_HD T slot_gradient(T z, T slope) const {
    return factor_ == 0 ? 0 : factor_ * (slope - q_of(z).value * slopes_);
  }

 private:
  static constexpr T none = -infinity<T>();

  FUSEL_HD static Prob<T> prob(T log) { return {std::exp(log), log, log == none}; }
  FUSEL_HD T tempered(T z) const { return (z - max_) * rate_; }
  /// It rounds as the terms of the slots' sum did, so that the errors cancel.
  FUSEL_HD Prob<T> q_of(T z) const { return prob((z - best_logit_) * rate_ + best_log_q_); }

  T rate_ = 1, max_ = 0, best_logit_ = 0, best_log_q_ = 0;
  T factor_ = 0, slopes_ = 0, tail_ = none, tail_gradient_ = 0;
};

}  // namespace fusel::kernels
