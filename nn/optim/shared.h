#pragma once
// What the optimizer, its update rules and clipping share.

#include <fusel/nn/kernels/multi_tensor.h>
#include <fusel/nn/kernels/update.h>
#include <fusel/nn/optimizers.h>
#include <fusel/ops/detail/raw.h>

namespace fusel::nn {

inline void require_within(const char* op, const char* name, double value,
                           double limit = kernels::infinity<double>()) {
  if (value >= 0 && value < limit) return;
  fail("{}: {} must be in [0, {}), but is {}", op, name, limit, value);
}

inline kernels::Weights weights(const Tensor& parameter, const Tensor& master) {
  return {span(parameter), span(master), span(parameter.grad())};
}

/// `state` in the dtype and on the device that `parameter` now needs; zeros at first.
inline Tensor follow(const Tensor& state, const Tensor& parameter) {
  const DType dtype = compute_dtype(parameter.dtype());
  return state.defined() ? state.to(dtype).to(parameter.device())
                         : zeros(parameter.shape(), dtype, parameter.device());
}

/// Calls run(list, grid, device) with item_of(i) for each of the tensors. A list's tensors share a
/// device and a compute type.
template <class ItemOf, class Run>
void in_lists(const std::vector<Tensor>& tensors, ItemOf item_of, Run run) {
  using List = kernels::TensorList<decltype(item_of(0))>;
  const auto kind = [&](std::size_t i) {
    return std::pair{tensors[i].device(), compute_dtype(tensors[i].dtype())};
  };
  for (std::size_t i = 0; i < tensors.size();) {
    const auto shared = kind(i);
    List list{};
    for (; i < tensors.size() && kind(i) == shared && list.count < List::capacity; ++i)
      list.add(item_of(i), tensors[i].numel());
    run(list, kernels::Grid{list.rows(), List::row_length, shared.second}, shared.first);
  }
}

struct Clipping {
  Tensor norm, factor;
};

/// With `buckets`, the parameters are this rank's shards, and the norm is that of all ranks'.
Clipping clipping(const char* op, const std::vector<Tensor>& parameters, double max_norm,
                  const Buckets* buckets = nullptr);
void scale_grad(const Tensor& parameter, const Tensor& factor);

}  // namespace fusel::nn
