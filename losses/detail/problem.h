#pragma once
// A call of a loss, checked and in the one form that both methods work from.

#include <fusel/losses/kernels/row_loss.h>
#include <fusel/losses/losses.h>

#include <array>

namespace fusel::losses {

using kernels::Index;
using kernels::Target;

/// A student or a teacher: a head, or just `values` (logits, probabilities or log-probabilities).
struct Side {
  Tensor values{}, weight{}, bias{};
  double scale = 1, softcap = 0;

  bool is_head() const { return weight.defined(); }
  Index width() const { return is_head() ? weight.size(0) : values.size(-1); }
};

/// Which rows count, after shifting and masking. All on the device.
struct Plan {
  Tensor labels;   // [rows], -1 for none
  Tensor weights;  // [rows], 0 for a skipped row
  Tensor scale;    // what the reduction multiplies the sum by
  Tensor count, weight_sum;
};

struct Problem {
  const char* op;
  kernels::Objective objective;
  Reduction reduction;
  std::optional<double> divisor;
  std::optional<Index> chunk_rows;
  bool overwrite_logits;

  Shape batch;  // the leading dimensions
  Index rows, vocab;
  bool vocab_given;
  Device device;
  DType compute;

  Side student;
  Target target;  // none if the soft term has weight 0
  Side teacher;
  Tensor ids, tail_logprob;  // of a top-k teacher
  Plan plan;

  /// Everything that a backward pass may need, so that it can be saved and put back.
  std::array<Tensor*, 13> tensors() {
    return {&student.values, &student.weight, &student.bias, &teacher.values,
            &teacher.weight, &teacher.bias,   &ids,          &tail_logprob,
            &plan.labels,    &plan.weights,   &plan.scale,   &plan.count,
            &plan.weight_sum};
  }
};

/// `teacher` is null for cross_entropy(), whose labels and weights are then in `options`.
Problem make_problem(const char* op, const Student& student, const Teacher* teacher,
                     const LossOptions& options);

/// x's rows as a kernel finds them. If two strides cannot say where they are, x is replaced by a
/// contiguous copy.
kernels::Rows rows_of(Tensor& x, bool of_chunk = false);

/// The top-k teacher as a kernel finds it; empty for any other.
kernels::TopKView top_k_view(Problem& problem);

/// A head's first `vocab` logits for some rows of hidden states, through the public ops.
Tensor dense_logits(const Side& head, const Tensor& hidden, Index vocab, DType dtype);

Loss dense_loss(Problem problem);
Loss fused_loss(Problem problem);

}  // namespace fusel::losses
