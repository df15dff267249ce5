#pragma once
// The row kernel: the loss of each row of a chunk, and its gradient, in one launch. It reads
// [rows, V] logits and a target, and writes a [statistics, rows] report and a [rows, V] gradient.
// The mathematics is in math/row_program.h. cpu/ and cuda/ each hold a row for it in their own way.

#include <fusel/losses/kernels/rows.h>
#include <fusel/losses/losses.h>
#include <fusel/tensor/backend/fault.h>

namespace fusel::kernels {

struct Objective {
  Divergence divergence;
  Tail tail;
  double beta, inv_temperature, soft_weight, hard_weight, smoothing, z_loss;
  bool metrics;
  bool takes_any_mass;  // These two are copied from the divergence's traits.
  double least_tail;
};

/// `ids` is no teacher, but the columns that log_probs() is asked for.
enum class Target : std::uint8_t { none, logits, probs, top_k, ids };

/// A top-k teacher, or ids alone.
struct TopKView {
  RowSpans ids{}, logprobs{}, tail_logprob{};
  int k = 0;
  Index vocab = 0;
  bool cut = false;  // Whether an id past `vocab` is an empty slot, and not a fault.
  ErrorFlag fault{};

  struct Slot {
    int id;  // It is -1 if the slot is empty.
    double logprob;
  };

  FUSEL_HD Slot slot(RowId row, Index i) const {
    const auto id = ids[row].get<Index>(i);
    // Read in its own dtype, an f32 costs no call, and so loads together with the id.
    const double logprob = !logprobs                           ? 0
                           : logprobs.base.dtype == DType::f64 ? logprobs[row].get<double>(i)
                                                               : logprobs[row].get<float>(i);
    if (id == -1 || logprob == -infinity<double>() || (cut && id >= vocab)) {
      return {-1, -infinity<double>()};
    }
    if (id >= 0 && id < vocab) return {static_cast<int>(id), logprob};
    fault.raise(static_cast<double>(id), vocab);
    return {0, not_a_number<double>()};
  }
};

/// What is reported of each row. The first three are multiplied by the row's weight.
enum Statistic : std::uint8_t {
  value,
  hard,
  soft,
  correct,
  entropy,
  agreement,
  soft_entropy,
  statistics
};

/// The results of log_probs(), which are null in backward, and their upstream gradients. Each is
/// contiguous and in the compute type. A null `grad_values` counts as 1, and `grad_entropy` as 0.
struct LogProbsView {
  Span values{}, entropy{};
  Index* argmax = nullptr;
  Span grad_values{}, grad_entropy{};
};

struct RowLoss {
  Objective objective;
  Target target;
  Chunk chunk;
  int vocab;
  DType compute;

  Source student, teacher;  // `teacher` is set if has_full_teacher().
  TopKView top_k;

  // These have an entry for each row of the batch, as MaskRows has left them.
  const Index* labels;
  Span weights;
  Span report;  // [statistics, batch_rows]
  Index batch_rows;

  /// This is null if no gradient is wanted. It may lie over the student's rows, in the same dtype
  /// or, with the same first byte, in a narrower one.
  RowSpans gradient;
  /// The gradient is multiplied by these three and by the row's weight. A null span counts as 1.
  Span upstream, mean_scale;
  double factor;
  Span label_gradient;  // Unless it is null, this gets each label's entry before it is rounded.
  LogProbsView log_probs;

  template <class T>
  FUSEL_HD T weight(RowId id) const {
    return static_cast<const T*>(weights.data)[id.batch];
  }
  FUSEL_HD bool has_full_teacher() const {
    return target == Target::logits || target == Target::probs;
  }
};

void row_loss(Device device, const RowLoss& args);
void row_loss_on_gpu(Stream stream, const RowLoss& args);
/// Faster kernels for a few slots and no gradient. They return false for any other call.
bool launch_loss_alone(Stream stream, const RowLoss& args);

}  // namespace fusel::kernels
