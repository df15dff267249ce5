#pragma once
// What a backward pass does to a leaf. Passes on several threads and streams may share one.

#include <fusel/tensor/tensor.h>

#include <map>

namespace fusel {

/// Adds `grad` to the leaf's gradient. A first gradient that nobody else holds is adopted.
void accumulate_grad(const Tensor& leaf, Tensor grad);
/// Backward::add_in_place() for a leaf.
bool add_to_grad(const Tensor& leaf, const std::function<bool(const Tensor&)>& add);

/// By their numbers, which rise in the order in which they were registered.
using Hooks = std::map<std::uint64_t, std::function<void(const Tensor&)>>;
/// A copy, to be run unlocked, since a hook may read the gradient or remove itself.
Hooks hooks_of(const Tensor& leaf);
/// Lets a hook leave work for the end of the pass that called it. A pass that throws drops it.
void after_backward(std::function<void()> work);

}  // namespace fusel
