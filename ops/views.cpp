#include <fusel/ops/detail/raw.h>

#include <optional>

namespace fusel {
namespace {

/// `shape` with its -1 filled in.
Shape resolve(const char* op, const Tensor& x, const Shape& shape) {
  require_defined(op, x);
  Shape result = shape;
  if (std::ranges::count(shape, -1) == 1) {
    const auto free = static_cast<int>(std::ranges::find(shape, -1) - shape.begin());
    if (const auto rest = shape.without(free).numel(); rest > 0) result[free] = x.numel() / rest;
  }
  if (std::ranges::any_of(result, [](auto n) { return n < 0; }) || result.numel() != x.numel()) {
    fail("{}: cannot give shape {} to the {} elements of {}", op, shape, x.numel(), x.shape());
  }
  return result;
}

/// The strides that show x as `shape`, if each new dimension lies within one evenly spaced run.
std::optional<Shape> strides_for(const Tensor& x, const Shape& shape) {
  if (x.is_contiguous()) return contiguous_strides(shape);
  const kernels::Layout runs = make_layout(x.shape(), {&x.strides(), 1});
  Shape strides = shape;
  int run = 0;
  Int used = 1;
  for (int d = shape.size() - 1; d >= 0; --d) {
    if (used == runs.sizes[run] && shape[d] > 1) {
      ++run;
      used = 1;
    }
    strides[d] = runs.strides[0][run] * used;
    used *= shape[d];
    if (runs.sizes[run] % used != 0) return std::nullopt;
  }
  return strides;
}

Tensor record_reshape(const char* op, const Tensor& x, const Tensor& y) {
  return record(op, y, {.inputs = {x}}, [shape = x.shape()](const Backward& pass) {
    return Grads{reshape(pass.grad(), shape)};
  });
}

/// `length` entries of a dimension, `step` apart.
Tensor part(const char* op, const Tensor& x, int dim, Int start, Int length, Int step) {
  const auto of = [=](const Tensor& whole) {
    const Int stride = whole.stride(dim);
    return alias(whole, whole.shape().with(dim, length), whole.strides().with(dim, stride * step),
                 length > 0 && whole.numel() > 0 ? start * stride : 0);
  };
  return record(op, of(x), {.inputs = {x}}, [of, shape = x.shape()](const Backward& pass) {
    if (pass.grad().shape() == shape) return Grads{pass.grad()};
    const auto add = [&](const Tensor& sum) { return of(sum).add_(pass.grad()).defined(); };
    if (pass.add_in_place(0, add)) return Grads(1);
    const Tensor grad = zeros(shape, pass.grad().dtype(), pass.grad().device());
    of(grad).copy_(pass.grad());
    return Grads{grad};
  });
}

}  // namespace

Tensor view(const Tensor& x, const Shape& shape) {
  const Shape sizes = resolve("view", x, shape);
  const auto strides = strides_for(x, sizes);
  if (!strides) {
    fail("view: shape {} with strides {} cannot be seen as {}; use reshape()", x.shape(),
         x.strides(), sizes);
  }
  return record_reshape("view", x, alias(x, sizes, *strides));
}

Tensor reshape(const Tensor& x, const Shape& shape) {
  const Shape sizes = resolve("reshape", x, shape);
  if (sizes == x.shape() && needs_grad(x)) return x;
  const auto strides = strides_for(x, sizes);
  return record_reshape(
      "reshape", x,
      strides ? alias(x, sizes, *strides) : alias(copy_of(x), sizes, contiguous_strides(sizes)));
}

Tensor flatten(const Tensor& x, int first, int last) {
  require_defined("flatten", x);
  Shape shape = x.dim() == 0 ? Shape{1} : x.shape();
  first = wrap_dim("flatten", first, shape.size());
  last = wrap_dim("flatten", last, shape.size());
  if (first > last) fail("flatten: dimension {} comes after {}", first, last);
  for (int d = last; d > first; --d) shape = shape.with(d - 1, shape[d - 1] * shape[d]).without(d);
  return reshape(x, shape);
}

Tensor transpose(const Tensor& x, int dim0, int dim1) {
  const int a = wrap_dim("transpose", dim0, x), b = wrap_dim("transpose", dim1, x);
  const auto swapped = [=](const Shape& s) { return s.with(a, s[b]).with(b, s[a]); };
  return record("transpose", alias(x, swapped(x.shape()), swapped(x.strides())), {.inputs = {x}},
                [a, b](const Backward& pass) { return Grads{transpose(pass.grad(), a, b)}; });
}

Tensor permute(const Tensor& x, const Shape& dims) {
  require_defined("permute", x);
  Shape shape = x.shape(), strides = x.strides(), inverse = x.shape();
  unsigned seen = 0;
  for (int i = 0; dims.size() == x.dim() && i < x.dim(); ++i) {
    if (dims[i] < -x.dim() || dims[i] >= x.dim()) break;
    const int d = wrap_dim("permute", static_cast<int>(dims[i]), x);
    shape[i] = x.size(d);
    strides[i] = x.stride(d);
    inverse[d] = i;
    seen |= 1U << d;
  }
  if (dims.size() != x.dim() || seen + 1 != 1U << x.dim()) {
    fail("permute: {} is not an order of {} dimensions", dims, x.dim());
  }
  return record("permute", alias(x, shape, strides), {.inputs = {x}},
                [inverse](const Backward& pass) { return Grads{permute(pass.grad(), inverse)}; });
}

Tensor narrow(const Tensor& x, int dim, Int start, Int length) {
  dim = wrap_dim("narrow", dim, x);
  const Int size = x.size(dim), first = start < 0 ? start + size : start;
  if (first < 0 || length < 0 || length > size - first) {
    fail("narrow: {} entries from {} do not fit dimension {} of {}", length, start, dim, x.shape());
  }
  return part("narrow", x, dim, first, length, 1);
}

Tensor slice(const Tensor& x, int dim, Int start, Int stop, Int step) {
  dim = wrap_dim("slice", dim, x);
  if (step <= 0) fail("slice: step must be positive, but is {}", step);
  const Int size = x.size(dim);
  const auto place = [&](auto i) { return std::clamp<Int>(i < 0 ? i + size : i, 0, size); };
  const Int reach = place(stop) - place(start);
  return part("slice", x, dim, place(start), reach > 0 ? (reach - 1) / step + 1 : 0,
              std::min(step, size + 1));
}

Tensor select(const Tensor& x, int dim, Int index) {
  dim = wrap_dim("select", dim, x);
  if (index < -x.size(dim) || index >= x.size(dim)) {
    fail("select: no entry {} in dimension {} of {}", index, dim, x.shape());
  }
  return squeeze(narrow(x, dim, index, 1), dim);
}

Tensor squeeze(const Tensor& x, int dim) {
  dim = wrap_dim("squeeze", dim, x);
  return view(x, x.size(dim) == 1 ? x.shape().without(dim) : x.shape());
}

Tensor unsqueeze(const Tensor& x, int dim) {
  require_defined("unsqueeze", x);
  return view(x, x.shape().inserting(wrap_dim("unsqueeze", dim, x.dim() + 1), 1));
}

Tensor expand(const Tensor& x, const Shape& shape) {
  require_defined("expand", x);
  Shape sizes = shape;
  for (int i = 1; i <= std::min(x.dim(), sizes.size()); ++i) {
    if (sizes[sizes.size() - i] == -1) sizes[sizes.size() - i] = x.size(-i);
  }
  sizes.numel();  // throws on a negative size or an overflow
  if (broadcast_shapes("expand", x.shape(), sizes) != sizes) {
    fail("expand: cannot broadcast {} to {}", x.shape(), shape);
  }
  return record(
      "expand", alias(x, sizes, broadcast_strides(x, sizes)), {.inputs = {x}},
      [own = x.shape()](const Backward& pass) { return Grads{sum_to(pass.grad(), own)}; });
}

}  // namespace fusel
