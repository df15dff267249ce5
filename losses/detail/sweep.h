#pragma once
// One sweep of the fused kernels over all the rows, a chunk at a time if either side is a head.

#include <fusel/losses/detail/problem.h>

namespace fusel::losses {

/// Which of the student's values, weight and bias get a gradient.
using Wanted = std::array<bool, 3>;

struct SweepOptions {
  Wanted wanted{};
  /// One for each row, or one for all. Undefined, the gradients are those for an upstream of 1.
  Tensor upstream{};
  /// Whether the gradient of logits replaces them.
  bool in_place = false;
};

struct Swept {
  Tensor report;                  // [statistics, rows]
  std::array<Tensor, 3> grads{};  // a head's may be wider than its dtype
  Tensor label_gradient{};        // [rows], for bf16 logits with a hard term and no upstream
};

Swept sweep(Problem problem, const SweepOptions& options);

}  // namespace fusel::losses
