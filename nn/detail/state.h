#pragma once

#include <fusel/io/safetensors.h>
#include <fusel/tensor/detail/check.h>

namespace fusel::nn {

/// Copies every tensor of `from` into its namesake, once all are known to have one of their shape.
inline void copy_state(const StateDict& to, const StateDict& from) {
  const char* op = "load_state_dict";
  for (const auto& [name, own] : to) {
    if (!from.contains(name)) fail("{}: {} is missing", op, name);
    require_defined(op, from.at(name), name.c_str());
    require_shape(op, from.at(name), name.c_str(), own.shape());
  }
  for (const auto& [name, value] : from) {
    if (!to.contains(name)) fail("{}: there is no place for {}", op, name);
  }
  for (const auto& [name, own] : to) own.copy_(from.at(name).detach());
}

}  // namespace fusel::nn
