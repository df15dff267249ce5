#pragma once
// A call of a loss, checked and in the one form that every method and path works from.

#include <fusel/losses/kernels/row_loss.h>
#include <fusel/losses/losses.h>
#include <fusel/tensor/factories.h>

namespace fusel::losses {

using kernels::Index;
using kernels::Target;

/// A student or a teacher. Without a weight, `values` holds logits, probabilities or the
/// log-probabilities of a top k. With one, it holds the hidden states of a head.
struct Side {
  Tensor values{}, weight{}, bias{};
  double scale = 1, softcap = 0;

  bool is_head() const { return weight.defined(); }
  Index columns() const { return is_head() ? weight.size(0) : values.size(-1); }
};

/// One T for each of the student's tensors that can get a gradient.
template <class T>
struct PerInput {
  T values{}, weight{}, bias{};

  bool any() const { return values || weight || bias; }
  std::vector<T> list() const { return {values, weight, bias}; }
};

/// Which rows count, and by how much. Once mask_rows() has made it, nothing knows of `shift` or
/// `ignore_index`. All of it is on the device.
struct RowMask {
  static RowMask in(const Tensor& memory, Index rows, DType compute);

  /// [2 · rows + 1] in i64. The others are views of it, as allocations are slow under PyTorch.
  Tensor memory{};
  Tensor labels{};   // [rows], with -1 for no label
  Tensor weights{};  // [rows], with 0 for a skipped row
  Tensor scale{};    // The reduction multiplies the sum by this.
};

struct Problem {
  const char* op = nullptr;
  kernels::Objective objective{};
  Method method{};
  Reduction reduction{};
  std::optional<double> divisor;
  Tensor device_divisor;  // The PyTorch binding may put one number here in place of `divisor`.
  std::optional<Index> chunk_rows;
  std::optional<Index> counted_rows;  // If it is set, each of them has weight 1.
  bool overwrite_logits = false;

  Shape batch;  // These are the leading dimensions.
  Index rows = 0, vocab = 0;
  bool vocab_given = false;
  Device device;
  DType compute{};

  Side student;
  PerInput<bool> wanted;         // The caller sets which gradients to form.
  Target target = Target::none;  // It is `none` too if the soft term has weight 0.
  Side teacher;
  Tensor ids, tail_logprob;       // A top-k teacher has these, and log_probs() the first.
  bool entropy_gradient = false;  // Whether log_probs()'s entropy has an upstream gradient.
  bool close_heads = false;       // Whether the two sides have proved too close for 16-bit logits.
  RowMask mask;

  bool uses_temperature() const { return target != Target::none || objective.metrics; }
  /// Whether the student's softmax is needed both at a temperature and at 1.
  bool has_two_temperatures() const {
    return uses_temperature() && objective.inv_temperature != 1 &&
           (objective.hard_weight != 0 || objective.metrics);
  }

  /// Makes the tensors that outlive the call. The PyTorch binding makes them PyTorch's.
  using Allocate = Tensor (*)(const Shape&, DType, Device);
  Allocate allocate = empty;
  Tensor new_result(const Shape& shape, DType dtype) const {
    return allocate(shape, dtype, device);
  }
};

/// The options of cross_entropy() as those of distill(). It throws if one has no meaning there.
LossOptions hard_term_only(const Tensor& labels, LossOptions options);

/// Checks a call, and launches no kernel of the loss. `teacher` is null for the hard term alone.
Problem make_problem(const char* op, const Student& student, const Teacher* teacher,
                     const LossOptions& options);

/// Checks that `ids` has K slots for each of the student's rows, and makes them the problem's.
void take_ids(Problem& problem, const Tensor& ids, const char* name);

/// Fills problem.mask, and returns a Loss that has only `count` and `weight_sum` so far.
Loss mask_rows(Problem& problem, const LossOptions& options);

/// x's rows as a kernel finds them. If two strides cannot say where they are, x is replaced by a
/// contiguous copy.
kernels::RowSpans rows_of(Tensor& x, bool of_chunk = false);

/// The ids and their log-probabilities as a kernel finds them. Without ids the view is empty.
kernels::TopKView top_k_view(Problem& problem);

/// Rethrows `error` with advice on how this call could take less memory.
[[noreturn]] void advise_on_memory(const Problem& problem, const OutOfMemory& error);

}  // namespace fusel::losses
