#pragma once

#include <fusel/autograd/gradcheck.h>
#include <fusel/nn/module.h>

namespace fusel::nn {

/// As fusel::gradcheck(), by each of the module's parameters that requires a gradient. For the time
/// of the check the module holds f64 copies, so floating inputs that `fn` captures must be f64.
/// Each call of `fn` draws the same random numbers, so dropout can stay on. The module's values and
/// gradients are left as they were.
bool gradcheck(Module& module, const std::function<Tensor()>& fn,
               const GradcheckOptions& options = {});

}  // namespace fusel::nn
