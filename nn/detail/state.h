#pragma once

#include <fusel/nn/module.h>
#include <fusel/tensor/detail/check.h>
#include <fusel/tensor/detail/impl.h>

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

/// Throws unless each tensor of either has a namesake of its shape in the other.
inline void require_matching(const StateDict& to, const StateDict& from) {
  const char* op = "load_state_dict";
  for (const auto& [name, own] : to) {
    if (!from.contains(name)) fail("{}: {} is missing", op, name);
    require_defined(op, from.at(name), name.c_str());
    require_shape(op, from.at(name), name.c_str(), own.shape());
  }
  for (const auto& [name, value] : from) {
    if (!to.contains(name)) fail("{}: there is no place for {}", op, name);
  }
}

/// Copies every tensor of `from` into its namesake, once all are known to match.
inline void copy_state(const StateDict& to, const StateDict& from) {
  require_matching(to, from);
  for (const auto& [name, own] : to) own.copy_(from.at(name).detach());
}

}  // namespace fusel::nn
