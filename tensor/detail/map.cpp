#include <fusel/tensor/backend/launch.h>
#include <fusel/tensor/detail/check.h>
#include <fusel/tensor/detail/map.h>
#include <fusel/tensor/factories.h>
#include <fusel/tensor/kernels/elementwise.h>

namespace fusel {

Shape broadcast_shapes(const char* op, const Shape& a, const Shape& b) {
  Shape result = a.size() >= b.size() ? a : b;
  for (int i = 1; i <= std::min(a.size(), b.size()); ++i) {
    const Int x = a[a.size() - i], y = b[b.size() - i];
    if (x != y && x != 1 && y != 1) fail("{}: shapes {} and {} do not broadcast", op, a, b);
    result[result.size() - i] = x == 1 ? y : x;
  }
  return result;
}

Shape broadcast_strides(const Tensor& x, const Shape& shape) {
  const Shape &sizes = x.shape(), &steps = x.strides();
  Shape strides = shape;
  for (int d = 0, own = sizes.size() - shape.size(); d < shape.size(); ++d, ++own) {
    strides[d] = own >= 0 && sizes[own] == shape[d] ? steps[own] : 0;
  }
  return strides;
}

kernels::Layout make_layout(const Shape& shape, std::span<const Shape> strides) {
  kernels::Layout layout;
  for (int d = shape.size() - 1; d >= 0; --d) {
    if (shape[d] == 1) continue;
    // A dimension joins the one inside it if every operand steps evenly across the two.
    const int inner = layout.rank - 1;
    bool joins = inner >= 0;
    for (std::size_t i = 0; joins && i < strides.size(); ++i) {
      joins = strides[i][d] == layout.strides[i][inner] * layout.sizes[inner];
    }
    if (joins) {
      layout.sizes[inner] *= shape[d];
      continue;
    }
    for (std::size_t i = 0; i < strides.size(); ++i) layout.strides[i][layout.rank] = strides[i][d];
    layout.sizes[layout.rank++] = shape[d];
  }
  return layout;
}

void map_into(const Tensor& out, Fn fn, std::initializer_list<Operand> inputs,
              kernels::Parameters parameters) {
  const Shape& shape = out.shape();
  std::array<Shape, kernels::max_operands> strides{out.strides()};
  std::array<kernels::Span, kernels::max_operands> spans{span(out)};
  std::array<double, kernels::max_operands> constants{};
  DType widest = out.dtype();
  bool fractional = false;
  int count = 1;
  for (const Operand& input : inputs) {
    if (input.is_number()) {
      constants[count] = input.number();
      fractional |= is_floating(input.dtype());
    } else {
      spans[count] = span(input.tensor());
      strides[count] = broadcast_strides(input.tensor(), shape);
      widest = promote(widest, input.dtype());
    }
    ++count;
  }
  if (fractional && !is_floating(widest)) widest = DType::f64;
  const kernels::Elementwise kernel{fn,    parameters, count, make_layout(shape, strides),
                                    spans, constants};
  const kernels::Grid grid = kernel.layout.grid(compute_dtype(widest));
  if (kernels::is_costly(fn)) return launch(out.device(), grid, kernels::CostlyElementwise{kernel});
  launch(out.device(), grid, kernel);
}

Tensor map(const char* op, DType dtype, Fn fn, std::initializer_list<Operand> inputs,
           kernels::Parameters parameters) {
  const Tensor* first = nullptr;
  Shape shape;
  for (const Operand& input : inputs) {
    if (input.is_number()) continue;
    if (first == nullptr) first = &input.tensor();
    require_same_device(op, *first, "one operand", input.tensor(), "another");
    shape = broadcast_shapes(op, shape, input.tensor().shape());
  }
  Tensor out = empty(shape, dtype, first != nullptr ? first->device() : Device::cpu());
  map_into(out, fn, inputs, parameters);
  return out;
}

}  // namespace fusel
