#include <fusel/ops/detail/raw.h>
#include <fusel/ops/indexing.h>
#include <fusel/ops/kernels/indexing.h>

namespace fusel {
namespace {

using Move = kernels::Indexed::Move;

void run(const char* op, Move move, const Tensor& table, int dim, const Tensor& index,
         const Tensor& values) {
  const std::array strides{index.strides(), values.strides(), table.strides().with(dim, 0)};
  const bool in_order = move != Move::gather && deterministic();
  const kernels::Indexed kernel{
      .move = move,
      .layout = make_layout(in_order ? index.shape().with(dim, 1) : index.shape(), strides),
      .bases = {span(index), span(values), span(table)},
      .size = table.size(dim),
      .stride = table.stride(dim),
      .steps = in_order ? index.size(dim) : 1,
      .index_step = index.stride(dim),
      .values_step = values.stride(dim),
      .fault = kernels::error_flag(table.device(), op, "index {:.0f} is outside [0, {})")};
  launch(table.device(), kernel.layout.grid(compute_dtype(table.dtype())), kernel);
}

/// Requires that `index` fits within x in every dimension but `except`.
void require_fit(const char* op, const Tensor& index, const Tensor& x, const char* name,
                 int except) {
  require_integer(op, index, "index");
  require_same_device(op, x, name, index, "index");
  if (index.dim() != x.dim()) {
    fail("{}: index has {} dimensions but {} has {}", op, index.dim(), name, x.dim());
  }
  for (int d = 0; d < x.dim(); ++d) {
    if (d == except || index.size(d) <= x.size(d)) continue;
    fail("{}: index has {} {} but {} has {}", op, index.size(d),
         d == 0 ? "rows" : fmt::format("entries in dimension {}", d), name, x.size(d));
  }
}

Tensor take(const char* op, const Tensor& x, int dim, const Tensor& index) {
  const Tensor y = empty(index.shape(), x.dtype(), x.device());
  run(op, Move::gather, x, dim, index, y);
  return record(op, y, {.inputs = {x}, .saved = {index}},
                [op, dim, shape = x.shape()](const Backward& pass) {
                  const Tensor& g = pass.grad();
                  const Tensor dx = zeros(shape, compute_dtype(g.dtype()), g.device());
                  run(op, Move::add, dx, dim, pass.saved(0), g);
                  return Grads{dx};
                });
}

/// The part of `source` that `index` covers.
Tensor values_for(const char* op, const Tensor& x, const Tensor& index, const Operand& source) {
  if (source.is_number()) {
    return expand(full({}, source.number(), x.dtype(), x.device()), index.shape());
  }
  Tensor values = source.tensor();
  require_alike(op, x, "input", values, "source");
  require_fit(op, index, values, "source", -1);
  for (int d = 0; d < x.dim(); ++d) {
    if (values.size(d) > index.size(d)) values = narrow(values, d, 0, index.size(d));
  }
  return values;
}

Tensor place(const char* op, Move move, const Tensor& x, int dim, const Tensor& index,
             const Operand& source) {
  dim = wrap_dim(op, dim, x);
  require_fit(op, index, x, "input", dim);
  const Tensor values = values_for(op, x, index, source);
  const Tensor y = copy_of(x, move == Move::add ? compute_dtype(x.dtype()) : x.dtype(), x.device());
  run(op, move, y, dim, index, values);
  return record(op, y.to(x.dtype()), {.inputs = {x, values}, .saved = {index}},
                [=](const Backward& pass) {
                  const Tensor &g = pass.grad(), &index = pass.saved(0);
                  const bool erases = move == Move::put && pass.needs_grad(0);
                  return Grads{erases ? scatter(g, dim, index, 0) : g,
                               pass.needs_grad(1) ? take(op, g, dim, index) : Tensor{}};
                });
}

}  // namespace

Tensor gather(const Tensor& x, int dim, const Tensor& index) {
  dim = wrap_dim("gather", dim, x);
  require_fit("gather", index, x, "input", dim);
  return take("gather", x, dim, index);
}

Tensor index_select(const Tensor& x, int dim, const Tensor& index) {
  const char* op = "index_select";
  dim = wrap_dim(op, dim, x);
  require_integer(op, index, "index");
  require_same_device(op, x, "input", index, "index");
  if (index.dim() > 1) fail("{}: index must be a vector, but has shape {}", op, index.shape());
  Tensor along = flatten(index);
  for (int d = dim + 1; d < x.dim(); ++d) along = unsqueeze(along, -1);
  return take(op, x, dim, expand(along, x.shape().with(dim, index.numel())));
}

Tensor scatter(const Tensor& x, int dim, const Tensor& index, const Operand& source) {
  return place("scatter", Move::put, x, dim, index, source);
}

Tensor scatter_add(const Tensor& x, int dim, const Tensor& index, const Operand& source) {
  return place("scatter_add", Move::add, x, dim, index, source);
}

}  // namespace fusel
