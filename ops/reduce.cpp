#include <fusel/ops/arithmetic.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/indexing.h>
#include <fusel/ops/kernels/reduce.h>
#include <fusel/ops/kernels/topk.h>
#include <fusel/ops/reduce.h>
#include <fusel/ops/unary.h>

namespace fusel {
namespace {

using kernels::ceil_div;
using kernels::SumLanes;
using kernels::SumSlabs;

/// A longer lane is reduced in parts, so that a few of them can fill the device.
constexpr Int longest_part = 1 << 16;

struct Sum {
  DType dtype;
  double divisor = 1;
  bool squares = false;
};

/// Keeps `dim`, with size 1.
Tensor sum_along(const Tensor& input, int dim, Sum how) {
  const Tensor x = packed(input);
  const kernels::Lanes in = lanes(x, dim);
  const auto [count, length, compute] = lane_grid(x, dim);

  if (in.inner >= 16 && length > 1 && !how.squares) {
    const Int slabs = ceil_div(length, SumSlabs::depth);
    const Tensor partial = empty(x.shape().with(dim, slabs), compute, x.device());
    launch(x.device(), {count / in.inner * slabs, in.inner, compute}, SumSlabs{in, span(partial)});
    return sum_along(partial, dim, how);
  }
  if (length > longest_part) {
    const Int parts = ceil_div(length, longest_part);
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

Tensor scan(const Tensor& input, int dim, bool reversed, DType dtype) {
  const Tensor x = packed(input);
  Tensor y = empty(x.shape(), dtype, x.device()), totals;
  if (x.numel() == 0) return y;
  const kernels::Lanes in = lanes(x, dim);
  const Int slabs = ceil_div(in.length, SumSlabs::depth);
  const kernels::Grid grid{extent(x, 0, dim) * slabs, in.inner, compute_dtype(x.dtype())};
  if (slabs > 1) {
    totals = empty(x.shape().with(dim, slabs), grid.compute, x.device());
    launch(x.device(), grid, SumSlabs{in, span(totals)});
    totals = scan(totals, dim, reversed, grid.compute);
  }
  launch(x.device(), grid, kernels::ScanSlabs{in, span(totals), span(y), reversed});
  return y;
}

/// The first index of the maximum or the minimum. Keeps `dim`, with size 1.
Tensor best_index(const char* op, const Tensor& input, int dim, bool smallest) {
  dim = wrap_dim(op, dim, input);
  if (input.size(dim) == 0) fail("{}: dimension {} of {} is empty", op, dim, input.shape());
  const Tensor x = packed(input).detach();
  const auto [count, length, compute] = lane_grid(x, dim);
  const Int parts = lanes(x, dim).inner == 1 ? ceil_div(length, longest_part) : 1;
  Tensor found = empty(x.shape().with(dim, parts), DType::i64, x.device());
  launch(x.device(), {count * parts, parts > 1 ? longest_part : length, compute},
         kernels::Argmax{lanes(x, dim), data_of<Int>(found), parts, smallest});
  if (parts == 1) return found;
  return gather(found, dim, best_index(op, gather(x, dim, found), dim, smallest));
}

ValuesIndices best_along(const char* op, const Tensor& x, int dim, bool keepdim, bool smallest) {
  const Tensor indices = best_index(op, x, dim, smallest), values = gather(x, dim, indices);
  if (keepdim) return {values, indices};
  return {squeeze(values, dim), squeeze(indices, dim)};
}

Tensor best_of_all(const char* op, const Tensor& x, bool smallest) {
  require_defined(op, x);
  const Tensor y = best_along(op, flatten(x.detach()), 0, false, smallest).values;
  return record(op, y, {.inputs = {x}, .saved = {x, y}}, [](const Backward& pass) {
    const Tensor& x = pass.saved(0);
    const Tensor chosen = logical_or(x == pass.saved(1), x != x);
    return Grads{where(chosen, pass.grad() / sum(chosen), 0)};
  });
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

Tensor sum(const Tensor& x) { return sum(flat("sum", x), 0); }
Tensor sum(const Tensor& x, int dim, bool keepdim) { return total("sum", x, dim, keepdim, false); }
Tensor mean(const Tensor& x) { return mean(flat("mean", x), 0); }
Tensor mean(const Tensor& x, int dim, bool keepdim) { return total("mean", x, dim, keepdim, true); }

Tensor cumsum(const Tensor& x, int dim) {
  dim = wrap_dim("cumsum", dim, x);
  const Tensor y = scan(x, dim, false, is_floating(x.dtype()) ? x.dtype() : DType::i64);
  return record("cumsum", y, {.inputs = {x}}, [dim](const Backward& pass) {
    return Grads{scan(pass.grad(), dim, true, pass.grad().dtype())};
  });
}

Tensor norm(const Tensor& x, double p) { return norm(flat("norm", x), p, 0); }

Tensor norm(const Tensor& x, double p, int dim, bool keepdim) {
  require_floating("norm", x);
  dim = wrap_dim("norm", dim, x);
  if (!(p >= 1)) fail("norm: p must be at least 1, but is {}", p);
  if (std::isinf(p)) return max(abs(x), dim, keepdim).values;
  const DType compute = compute_dtype(x.dtype());
  const Tensor y = p == 2 ? sqrt(sum_along(x.detach(), dim, {compute, 1, true}))
                          : pow(sum(pow(abs(x.detach().to(compute)), p), dim, true), 1 / p);
  const Tensor result =
      record("norm", y.to(x.dtype()), {.inputs = {x}, .saved = {x, y}}, [p](const Backward& pass) {
        // The slope is sign(x) · (|x| / y)^(p - 1).
        const Tensor &x = pass.saved(0), y = where(pass.saved(1) == 0, 1, pass.saved(1));
        if (p == 2) return Grads{x * (pass.grad() / y)};
        return Grads{
            map("norm", x.dtype(), Fn::abs_grad, {pass.grad() * pow(abs(x) / y, p - 1), x})};
      });
  return keepdim ? result : squeeze(result, dim);
}

Tensor argmax(const Tensor& x) { return argmax(flat("argmax", x), 0); }

Tensor argmax(const Tensor& x, int dim, bool keepdim) {
  const Tensor y = best_index("argmax", x, dim, false);
  return keepdim ? y : squeeze(y, dim);
}

Tensor max(const Tensor& x) { return best_of_all("max", x, false); }
Tensor min(const Tensor& x) { return best_of_all("min", x, true); }

ValuesIndices max(const Tensor& x, int dim, bool keepdim) {
  return best_along("max", x, dim, keepdim, false);
}

ValuesIndices min(const Tensor& x, int dim, bool keepdim) {
  return best_along("min", x, dim, keepdim, true);
}

ValuesIndices topk(const Tensor& input, Int k, int dim, bool largest) {
  dim = wrap_dim("topk", dim, input);
  const Int size = input.size(dim);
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
