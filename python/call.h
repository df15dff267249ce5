#pragma once

#include <fusel/losses/detail/fused.h>

#include "tensors.h"

namespace fusel::python {

/// A call of a loss, read from the dictionary whose keys fusel/torch/_compiled.py lists.
struct Call {
  explicit Call(const nb::dict& fields);

  /// Checks the call. The results of the problem will be PyTorch's own tensors.
  losses::Problem problem();

  const char* op;
  Student student;
  std::optional<Teacher> teacher;
  LossOptions options;
  Tensor divisor;
  losses::PerInput<bool> wanted;
  Device device;
};

/// The same for a call of log_probs() or top_k(), whose keys are in fusel/torch/_rows.py.
struct RowsCall {
  RowsCall(const char* op, const nb::dict& fields);

  losses::Problem log_probs_problem() const;

  Student student;
  Tensor ids;
  std::int64_t k = 0;
  LogProbsOptions options;
  losses::PerInput<bool> wanted;
  Device device;
};

}  // namespace fusel::python
