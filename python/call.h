#pragma once

#include <fusel/losses/detail/problem.h>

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

}  // namespace fusel::python
