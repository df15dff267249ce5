#include <fusel/autograd/record.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/indexing.h>
#include <fusel/ops/kernels/reduce.h>
#include <fusel/ops/kernels/topk.h>
#include <fusel/ops/reduce.h>
#include <fusel/ops/views.h>
#include <fusel/tensor/backend/launch.h>
#include <fusel/tensor/factories.h>

namespace fusel {
namespace {

using kernels::ceil_div;
using kernels::SumLanes;
using kernels::SumSlabs;

struct Sum {
  DType dtype;
  double divisor = 1;
  bool squares = false;
};

/// Keeps `dim`, with size 1.
Tensor sum_along(const Tensor& input, int dim, Sum how) {
  constexpr std::int64_t longest_part = 1 << 16;
  const Tensor x = packed(input);
  const kernels::Lanes in = lanes(x, dim);
  const auto [count, length, compute] = lane_grid(x, dim);

  if (in.inner >= 16 && length > 1 && !how.squares) {
    const std::int64_t slabs = ceil_div(length, SumSlabs::depth);
    const Tensor partial = empty(x.shape().with(dim, slabs), compute, x.device());
    launch(x.device(), {count / in.inner * slabs, in.inner, compute}, SumSlabs{in, span(partial)});
    return sum_along(partial, dim, how);
  }
  if (length > longest_part) {
    const std::int64_t parts = ceil_div(length, longest_part);
    const Tensor partial = empty({count, parts}, compute, x.device());
    launch(x.device(), {count * parts, longest_part, compute},
           SumLanes{in, span(partial), parts, how.squares, 1});
    return view(sum_along(partial, 1, {how.dtype, how.divisor}), x.shape().with(dim, 1));
  }
  if (length == 1 && !how.squares) {
    if (how.divisor != 1) return map("mean", how.dtype, Fn::div, {x, how.divisor});
    return copy_of(x, how.dtype, x.device());
  }
  Tensor y = empty(x.shape().with(dim, 1), how.dtype, x.device());
  launch(x.device(), {count, length, compute}, SumLanes{in, span(y), 1, how.squares, how.divisor});
  return y;
}

Tensor total(const char* op, const Tensor& x, int dim, bool keepdim, bool average) {
  dim = wrap_dim(op, dim, x);
  if (average) require_floating(op, x);
  const double divisor = average ? static_cast<double>(x.size(dim)) : 1;
  const Tensor y = sum_along(x, dim, {is_floating(x.dtype()) ? x.dtype() : DType::i64, divisor});
  return record(op, keepdim ? y : squeeze(y, dim), {.inputs = {x}},
                [dim, divisor, shape = x.shape()](const Backward& pass) {
                  const Tensor g = divisor == 1 ? pass.grad() : pass.grad() / divisor;
                  return Grads{expand(reshape(g, shape.with(dim, 1)), shape)};
                });
}

Tensor flat(const char* op, const Tensor& x) {
  require_defined(op, x);
  return flatten(x);
}

}  // namespace

Tensor sum_to(const Tensor& x, const Shape& shape) {
  if (x.shape() == shape) return x;
  const NoGrad no_grad;
  const Sum how{compute_dtype(x.dtype())};
  Tensor y = x;
  const int extra = x.dim() - shape.size();
  if (extra > 0) y = squeeze(sum_along(flatten(x, 0, extra - 1), 0, how), 0);
  for (int d = 0; d < shape.size(); ++d) {
    if (y.size(d) != shape[d]) y = sum_along(y, d, how);
  }
  return y;
}

Tensor sum_of_squares(const Tensor& x) {
  return squeeze(sum_along(flatten(x.detach()), 0, {compute_dtype(x.dtype()), 1, true}), 0);
}

Tensor sum(const Tensor& x) { return sum(flat("sum", x), 0); }
Tensor sum(const Tensor& x, int dim, bool keepdim) { return total("sum", x, dim, keepdim, false); }
Tensor mean(const Tensor& x) { return mean(flat("mean", x), 0); }
Tensor mean(const Tensor& x, int dim, bool keepdim) { return total("mean", x, dim, keepdim, true); }

Tensor argmax(const Tensor& x) { return argmax(flat("argmax", x), 0); }

Tensor argmax(const Tensor& input, int dim, bool keepdim) {
  dim = wrap_dim("argmax", dim, input);
  if (input.size(dim) == 0) fail("argmax: dimension {} of {} is empty", dim, input.shape());
  const Tensor x = packed(input), y = empty(x.shape().with(dim, 1), DType::i64, x.device());
  launch(x.device(), lane_grid(x, dim),
         kernels::Argmax{lanes(x, dim), static_cast<std::int64_t*>(y.data_ptr())});
  return keepdim ? y : squeeze(y, dim);
}

ValuesIndices max(const Tensor& x, int dim, bool keepdim) {
  if (x.size(wrap_dim("max", dim, x)) == 0)
    fail("max: dimension {} of {} is empty", dim, x.shape());
  const Tensor indices = argmax(x, dim, true), values = gather(x, dim, indices);
  if (keepdim) return {values, indices};
  return {squeeze(values, dim), squeeze(indices, dim)};
}

Tensor max(const Tensor& x) {
  require_defined("max", x);
  const Tensor y = max(flatten(x.detach()), 0).values;
  return record("max", y, {.inputs = {x}, .saved = {x, y}}, [](const Backward& pass) {
    const Tensor& x = pass.saved(0);
    const Tensor chosen = logical_or(x == pass.saved(1), x != x);
    return Grads{where(chosen, pass.grad() / sum(chosen), 0)};
  });
}

ValuesIndices topk(const Tensor& input, std::int64_t k, int dim, bool largest) {
  dim = wrap_dim("topk", dim, input);
  const std::int64_t size = input.size(dim);
  if (k < 0 || k > size) fail("topk: k is {}, but dimension {} has {} entries", k, dim, size);
  if (size >= 1LL << 32) fail("topk: dimension {} has {} entries; the limit is 2^32", dim, size);
  const Tensor x = packed(input), indices = empty(x.shape().with(dim, k), DType::i64, x.device());
  if (indices.numel() > 0) {
    kernels::top_indices(x.device(), lane_grid(x, dim),
                         {lanes(x, dim), lanes(indices, dim), largest});
  }
  return {gather(input, dim, indices), indices};
}

}  // namespace fusel
