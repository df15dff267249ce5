#pragma once
// What the dense and the sparse row programs share: the hard term, and a row's bookkeeping.

#include <fusel/losses/kernels/row_loss.h>

namespace fusel::kernels {

/// One counted row.
template <class T>
struct Task {
  RowId id;
  int label;  // -1 for none
  T weight;
  T factor;  // of the whole gradient

  FUSEL_HD Task(const RowLoss& args, RowId id)
      : id(id),
        label(static_cast<int>(args.labels[id.batch])),
        weight(args.weight<T>(id)),
        factor(weight * T(args.factor)) {
    if (args.upstream)
      factor *= static_cast<T*>(args.upstream.data)[id.batch * args.upstream.stride];
    if (args.mean_scale) factor *= *static_cast<const T*>(args.mean_scale.data);
  }
};

/// What only some options need to know of the student's row.
template <class T>
struct Survey {
  T finite_columns = 1, mean_logit = 0;
  T correct = 0, entropy = 0;
};

/// The hard term. Its gradient is of_q * q - uniform - of_label * [column = label].
template <class T>
struct Hard {
  T loss = 0, of_q = 0, uniform = 0, of_label = 0;

  Hard() = default;
  /// logsumexp is top + log_sum; the two stay apart so that large logits cost no precision.
  FUSEL_HD Hard(const Objective& objective, T top, T log_sum, T label_logit, Survey<T> survey) {
    const T a = T(objective.smoothing), z_loss = T(objective.z_loss), lse = top + log_sum;
    of_q = 1 + 2 * z_loss * lse;
    uniform = a / survey.finite_columns;
    of_label = 1 - a;
    if (a < 1) loss += of_label * (log_sum - (label_logit - top));
    if (a > 0) loss += a * (log_sum - (survey.mean_logit - top));
    if (z_loss > 0) loss += z_loss * lse * lse;
  }
};

/// The rarer parts of a column's gradient, which most rows skip as a whole.
template <class T>
struct Extras {
  T of_exp = 0, top = 0;  // adds of_exp * exp(z - top): the hard term, beside another temperature
  T uniform = 0;
  T inverse_cap = 0;

  FUSEL_HD bool any() const { return of_exp != 0 || uniform != 0 || inverse_cap != 0; }

  FUSEL_HD T operator()(T gradient, T z) const {
    const T extended = gradient + of_exp * fast_exp(z - top) - uniform;
    return z == -infinity<T>() ? gradient : through_cap(extended, z);
  }

  FUSEL_HD T through_cap(T gradient, T z) const {
    const T t = z == -infinity<T>() ? 0 : z * inverse_cap;
    return gradient * ((1 - t) * (1 + t));
  }
};

/// How a row's gradient is spread over its columns: each gets extras(of_q * q + of_slope * slope),
/// and the label of_label less. For a sparse loss q is not normalised, and slots are patched.
template <class T>
struct Spreading {
  T of_q = 0, of_slope = 0, of_label = 0;
  Extras<T> extras;
};

template <class T>
FUSEL_HD T inverse_cap(const Source& student) {
  return student.softcap > 0 ? 1 / T(student.softcap) : 0;
}

template <class T>
FUSEL_HD void report(const RowLoss& args, const Task<T>& task, T hard_loss, T soft_loss,
                     Survey<T> survey) {
  T* out = static_cast<T*>(args.report.data) + task.id.batch;
  const T total =
      T(args.objective.hard_weight) * hard_loss + T(args.objective.soft_weight) * soft_loss;
  out[value * args.batch_rows] = task.weight * total;
  out[hard * args.batch_rows] = task.weight * hard_loss;
  out[soft * args.batch_rows] = task.weight * soft_loss;
  out[correct * args.batch_rows] = survey.correct;
  out[entropy * args.batch_rows] = survey.entropy;
}

}  // namespace fusel::kernels
