#pragma once
// What the dense and the sparse row programs share: the hard term, and a row's bookkeeping.

#include <fusel/losses/kernels/row_loss.h>

namespace fusel::kernels {

/// One counted row.
template <class T>
struct RowContext {
  RowId id;
  int label;  // -1 for none
  T weight;
  T factor;  // of the whole gradient

  FUSEL_HD RowContext(const RowLoss& args, RowId id)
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
struct RowStats {
  T finite_columns = 1, mean_logit = 0;
  T correct = 0, entropy = 0;
};

/// The hard term. Its gradient is coef_q * q - uniform - coef_label * [column = label].
template <class T>
struct Hard {
  T loss = 0, coef_q = 0, uniform = 0, coef_label = 0;

  Hard() = default;
  /// logsumexp is top + log_sum; the two stay apart so that large logits cost no precision.
  FUSEL_HD Hard(const Objective& objective, T top, T log_sum, T label_logit, RowStats<T> stats) {
    const T a = T(objective.smoothing), z_loss = T(objective.z_loss), lse = top + log_sum;
    coef_q = 1 + 2 * z_loss * lse;
    uniform = a / stats.finite_columns;
    coef_label = 1 - a;
    if (a < 1) loss += coef_label * (log_sum - (label_logit - top));
    if (a > 0) loss += a * (log_sum - (stats.mean_logit - top));
    if (z_loss > 0) loss += z_loss * lse * lse;
  }
};

/// The rarer parts of a column's gradient, which most rows skip as a whole.
template <class T>
struct GradCorrections {
  T coef_exp = 0,
    top = 0;  // adds coef_exp * exp(z - top): the hard term, beside another temperature
  T uniform = 0;
  T inverse_cap = 0;

  FUSEL_HD bool any() const { return coef_exp != 0 || uniform != 0 || inverse_cap != 0; }

  FUSEL_HD T operator()(T gradient, T z) const {
    const T extended = gradient + coef_exp * fast_exp(z - top) - uniform;
    return z == -infinity<T>() ? gradient : through_cap(extended, z);
  }

  FUSEL_HD T through_cap(T gradient, T z) const {
    const T t = z == -infinity<T>() ? 0 : z * inverse_cap;
    return gradient * ((1 - t) * (1 + t));
  }
};

/// How a row's gradient is spread over its columns: each gets corrections(coef_q * q + coef_slope *
/// slope), and the label coef_label less. For a sparse loss q is not normalised, and slots are
/// patched.
template <class T>
struct GradCoefficients {
  T coef_q = 0, coef_slope = 0, coef_label = 0;
  GradCorrections<T> corrections;
};

template <class T>
FUSEL_HD T inverse_cap(const Source& student) {
  return student.softcap > 0 ? 1 / T(student.softcap) : 0;
}

template <class T>
FUSEL_HD void report(const RowLoss& args, const RowContext<T>& context, T hard_loss, T soft_loss,
                     RowStats<T> stats) {
  T* out = static_cast<T*>(args.report.data) + context.id.batch;
  const T total =
      T(args.objective.hard_weight) * hard_loss + T(args.objective.soft_weight) * soft_loss;
  out[value * args.batch_rows] = context.weight * total;
  out[hard * args.batch_rows] = context.weight * hard_loss;
  out[soft * args.batch_rows] = context.weight * soft_loss;
  out[correct * args.batch_rows] = stats.correct;
  out[entropy * args.batch_rows] = stats.entropy;
}

}  // namespace fusel::kernels
