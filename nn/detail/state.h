#pragma once

#include <fusel/nn/module.h>
#include <fusel/tensor/detail/check.h>
#include <fusel/tensor/detail/impl.h>

#include <variant>

namespace fusel::nn {

/// Every handle to either of two tensors of one shape then sees the other's elements.
inline void swap_elements(const Tensor& a, const Tensor& b) {
  TensorImpl &x = impl(a), &y = impl(b);
  std::swap(x.storage, y.storage);
  std::swap(x.strides, y.strides);
  std::swap(x.offset, y.offset);
  std::swap(x.dtype, y.dtype);
}

/// The parameters, and the buffers that are floating.
inline std::vector<Tensor> floating_state(const Module& module) {
  std::vector<Tensor> all = module.parameters();
  for (const auto& [name, buffer] : module.named_buffers()) {
    if (is_floating(buffer.dtype())) all.push_back(buffer);
  }
  return all;
}

/// Module::to() for some of a module's tensors.
void convert_all(const std::vector<Tensor>& tensors, std::variant<DType, Device> target);

/// Throws unless namesakes have the same shape. A name that only one side has is an error too if
/// `strict`, and is otherwise returned.
IncompatibleKeys match_keys(const StateDict& to, const StateDict& from, bool strict = true);

}  // namespace fusel::nn
