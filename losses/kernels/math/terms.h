#pragma once
// What the two row programs share: the hard term, the form of a gradient, and a row's report.

#include <fusel/losses/kernels/row_loss.h>

namespace fusel::kernels {

/// What a kernel knows of a counted row before it reads the logits.
template <class T>
struct RowContext {
  RowId id;
  int label;  // It is -1 for none.
  T weight;
  T factor;  // The whole gradient is multiplied by this: weight · upstream / divisor.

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

/// Statistics of the student's row that only label smoothing and metrics need.
template <class T>
struct RowStats {
  T finite_columns = 1, mean_logit = 0;
  T entropy = 0, soft_entropy = 0;
  int argmax = -1, teacher_argmax = -1;  // -1 stands for none.
};

/// The hard term, with a = label_smoothing, lse = logsumexp(z), and F finite columns:
///
///   loss = (1 - a) (lse - z[label]) + a (lse - mean z) + z_loss · lse²
///   ∂loss / ∂z[j] = coef_q · q[j] - uniform - coef_label · [j = label]
///   coef_q = 1 + 2 z_loss · lse,   uniform = a / F,   coef_label = 1 - a
template <class T>
struct Hard {
  T loss = 0, coef_q = 0, uniform = 0, coef_label = 0;

  Hard() = default;
  /// lse is max + log_sum. The two stay apart so that large logits cost no precision.
  FUSEL_HD Hard(const Objective& objective, T max, T log_sum, T label_logit, RowStats<T> stats) {
    const T a = T(objective.smoothing), z_loss = T(objective.z_loss), lse = max + log_sum;
    coef_q = 1 + 2 * z_loss * lse;
    uniform = a / stats.finite_columns;
    coef_label = 1 - a;
    if (a < 1) loss += coef_label * (log_sum - (label_logit - max));
    if (a > 0) loss += a * (log_sum - (stats.mean_logit - max));
    if (z_loss > 0) loss += z_loss * lse * lse;
  }
};

/// The parts of a column's gradient g that most rows do not have, and so skip as a whole:
///
///   g' = (g + coef_exp · exp(z - max) - uniform) · (1 - (z / softcap)²)
///
/// The exponential is the hard term's q when the soft term has another temperature. The last factor
/// is the derivative of softcap · tanh(x / softcap), written in terms of its result z.
template <class T>
struct GradCorrections {
  T coef_exp = 0, max = 0;
  T uniform = 0;
  T inverse_cap = 0;

  FUSEL_HD bool any() const { return coef_exp != 0 || uniform != 0 || inverse_cap != 0; }

  FUSEL_HD T operator()(T gradient, T z) const {
    const T extended = gradient + coef_exp * fast_exp(z - max) - uniform;
    return z == -infinity<T>() ? gradient : through_cap(extended, z);
  }

  FUSEL_HD T through_cap(T gradient, T z) const {
    const T t = z == -infinity<T>() ? 0 : z * inverse_cap;
    return gradient * ((1 - t) * (1 + t));
  }
};

/// The numbers that turn a column's q and slope into its gradient, once the row's sums are known:
///
///   ∂loss / ∂z[j] = corrections(coef_q · q[j] + coef_slope · slope[j] - coef_label · [j = label])
///
/// A sparse row uses exp((z - max) / T) in place of q, and has no slopes outside its slots.
template <class T>
struct GradCoefficients {
  T coef_q = 0, coef_slope = 0, coef_label = 0;
  GradCorrections<T> corrections;
};

template <class T>
FUSEL_HD T inverse_cap(const Source& student) {
  return student.softcap > 0 ? 1 / T(student.softcap) : 0;
}

/// Writes the row's column of the [statistics, rows] report, which Totals then sums.
template <class T>
FUSEL_HD void report(const RowLoss& args, const RowContext<T>& context, T hard_loss, T soft_loss,
                     RowStats<T> stats) {
  T* out = static_cast<T*>(args.report.data) + context.id.batch;
  const T total =
      T(args.objective.hard_weight) * hard_loss + T(args.objective.soft_weight) * soft_loss;
  out[value * args.batch_rows] = context.weight * total;
  out[hard * args.batch_rows] = context.weight * hard_loss;
  out[soft * args.batch_rows] = context.weight * soft_loss;
  if (!args.objective.metrics) return;
  out[correct * args.batch_rows] = stats.argmax >= 0 && stats.argmax == context.label;
  out[entropy * args.batch_rows] = stats.entropy;
  out[agreement * args.batch_rows] = stats.argmax >= 0 && stats.argmax == stats.teacher_argmax;
  out[soft_entropy * args.batch_rows] = stats.soft_entropy;
}

}  // namespace fusel::kernels
