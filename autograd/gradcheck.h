#pragma once

#include <fusel/tensor/tensor.h>

#include <functional>

namespace fusel {

struct GradcheckOptions {
  double eps = 1e-6;  ///< the step of the central differences
  double atol = 1e-7, rtol = 1e-5;
  bool raise_exception = true;
};

/// Compares the whole Jacobian of `fn` with central differences, in f64, for each input that
/// requires a gradient. `fn` gets copies: the inputs and all gradients are left alone. It is an
/// error if `fn` ignores the copies.
///
/// Returns true if every entry has |analytic - numeric| <= atol + rtol * |numeric|. If not, it
/// throws an Error with the input, the element and both values, or returns false if so asked.
bool gradcheck(const std::function<Tensor(const std::vector<Tensor>&)>& fn,
               const std::vector<Tensor>& inputs, const GradcheckOptions& options = {});

}  // namespace fusel
