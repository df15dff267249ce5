#pragma once

#include <fusel/tensor/tensor.h>

#include <functional>

namespace fusel {

/// Gives f(inputs), but keeps only the inputs and not what f's ops save: backward calls f again for
/// that. Tensors that f captures, such as a module's parameters, get their gradients as usual.
///
/// f must do the same again: what it refers to must live until then, and be neither written to nor
/// frozen or thawed. It runs no backward pass of its own. Its random numbers are the same again.
Tensor checkpoint(std::function<Tensor(const std::vector<Tensor>&)> f,
                  const std::vector<Tensor>& inputs);

}  // namespace fusel
