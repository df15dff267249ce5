#pragma once
// The fused loss of a chunk of rows, with its gradient, in one launch. The mathematics is in
// row_program.h; row_loss.cpp and card_team.cuh hold a row for it, each in its device's way.

#include <fusel/losses/kernels/rows.h>
#include <fusel/losses/losses.h>
#include <fusel/tensor/backend/fault.h>

namespace fusel::kernels {

struct Objective {
  Divergence divergence;
  Tail tail;
  double beta, inv_temperature, soft_weight, hard_weight, smoothing, z_loss;
  bool metrics;
};

enum class Target : std::uint8_t { none, logits, probs, top_k };

/// A top-k teacher.
struct TopKView {
  Rows ids{}, logprobs{}, tail_logprob{};
  int k = 0;
  Index vocab = 0;
  bool cut = false;  // whether ids past `vocab` are empty slots, and not faults
  Alarm fault{};

  struct Slot {
    int id;  // -1 if empty
    double logprob;
  };

  FUSEL_HD Slot slot(RowId row, Index i) const {
    const auto id = ids[row].get<Index>(i);
    const auto logprob = logprobs[row].get<double>(i);
    if (id == -1 || logprob == -infinity<double>() || (cut && id >= vocab)) {
      return {-1, -infinity<double>()};
    }
    if (id >= 0 && id < vocab) return {static_cast<int>(id), logprob};
    fault.raise(static_cast<double>(id), vocab);
    return {0, not_a_number<double>()};
  }
};

/// What is reported of each row. The first three are multiplied by the row's weight.
enum Statistic : std::uint8_t { value, hard, soft, correct, entropy, statistics };

struct RowLoss {
  Objective objective;
  Target target;
  Chunk chunk;
  int vocab;
  DType compute;

  Source student, teacher;  // `teacher` for the targets logits and probs
  TopKView top_k;

  // One for each row of the batch.
  const Index* labels;  // -1 for none
  Span weights;         // 0 skips the row
  Span report;          // [statistics, batch_rows]
  Index batch_rows;

  /// Null if no gradient is wanted. It may lie over the student's rows, in the same dtype or, with
  /// the same first byte, in a narrower one.
  Rows gradient;
  /// The gradient's factors, beside the row's weight. A null span counts as 1.
  Span upstream, mean_scale;
  double factor;
  Span label_gradient;  // if not null, gets each row's entry at its label before it is rounded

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

}  // namespace fusel::kernels
