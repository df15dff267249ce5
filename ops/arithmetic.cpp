#include <fusel/ops/arithmetic.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/reduce.h>
#include <fusel/ops/unary.h>

namespace fusel {
namespace {

int category(DType dtype) { return is_floating(dtype) ? 2 : static_cast<int>(is_integer(dtype)); }

int priority(const Operand& x) { return x.is_number() ? 0 : 1 + (x.tensor().dim() > 0); }

DType result_dtype(const char* op, const Operand& a, const Operand& b) {
  if (!a.is_number()) require_defined(op, a.tensor(), "an operand");
  if (!b.is_number()) require_defined(op, b.tensor(), "an operand");
  if (category(a.dtype()) != category(b.dtype()) || priority(a) == priority(b)) {
    return promote(a.dtype(), b.dtype());
  }
  return priority(a) > priority(b) ? a.dtype() : b.dtype();
}

DType floating_dtype(const char* op, const Operand& a, const Operand& b) {
  const DType dtype = result_dtype(op, a, b);
  return is_floating(dtype) ? dtype : DType::f32;
}

/// Records y, given `grad(side, g, a, b)`: the gradient of operand `side` before it is summed back
/// to that operand's shape. Of a and b, it may use numbers and the tensors in `saved`.
template <class Grad>
Tensor record_binary(const char* op, const Tensor& y, const Operand& a, const Operand& b,
                     const Tensors& saved, Grad grad) {
  if (!needs_grad(a.tensor()) && !needs_grad(b.tensor())) return y;
  // An op that saves nothing can be replayed without retain_graph.
  const bool saves = std::ranges::any_of(saved, &Tensor::defined);
  const Recording recording{.inputs = {a.tensor(), b.tensor()}, .saved = saves ? saved : Tensors{}};
  const auto shape_of = [](const Operand& x) {
    return x.is_number() ? Shape{} : x.tensor().shape();
  };
  const std::array shapes{shape_of(a), shape_of(b)};
  const std::array numbers{a.number(), b.number()};
  return record(op, y, recording, [grad, saves, shapes, numbers](const Backward& pass) {
    const auto operand = [&](int side) {
      return saves && pass.saved(side).defined() ? Operand(pass.saved(side)) : numbers[side];
    };
    Grads grads(2);
    for (const int side : {0, 1}) {
      if (!pass.needs_grad(side)) continue;
      grads[side] = sum_to(grad(side, pass.grad(), operand(0), operand(1)), shapes[side]);
    }
    return grads;
  });
}

Tensor kept_for(const Operand& x, const Operand& other) {
  return needs_grad(other.tensor()) ? x.tensor() : Tensor{};
}

Tensor add(const char* op, const Operand& a, const Operand& b, double sign) {
  const Tensor y = map(op, result_dtype(op, a, b), Fn::add, {a, b}, {sign});
  return record_binary(op, y, a, b, {}, [sign](int side, const Tensor& g, auto&&, auto&&) {
    return side == 1 && sign < 0 ? -g : g;
  });
}

Tensor extremum(const char* op, Fn fn, const Operand& a, const Operand& b) {
  const Tensor y = map(op, result_dtype(op, a, b), fn, {a, b});
  return record_binary(op, y, a, b, {a.tensor(), b.tensor()},
                       [fn](int side, const Tensor& g, const Operand& a, const Operand& b) {
                         const Tensor lost = (side == 0) == (fn == Fn::maximum) ? a < b : b < a;
                         return where(lost, 0, where(a == b, g / 2, g));
                       });
}

Tensor compare(const char* op, Fn fn, const Operand& a, const Operand& b) {
  const DType dtype = result_dtype(op, a, b);
  // A number is rounded as a 16-bit tensor's elements were, or 0.1 would equal none of them.
  const auto alike = [&](const Operand& x) {
    return x.is_number() && size_of(dtype) == 2 ? full({}, x.number(), dtype).item<double>() : x;
  };
  return map(op, DType::boolean, fn, {alike(a), alike(b)});
}

/// `result` as a replacement for x, whose shape it must have, in x's dtype.
Tensor in_place_of(const char* op, const Tensor& x, const Tensor& result) {
  if (result.shape() != x.shape())
    fail("{}: the result would have shape {}, not {}", op, result.shape(), x.shape());
  if (category(result.dtype()) > category(x.dtype()))
    fail("{}: a result of {} cannot be stored in a tensor of {}", op, result.dtype(), x.dtype());
  return result.to(x.dtype());
}

/// A compound assignment. A write in place has no history, so a result that needs one can only
/// replace the handle, which would not reach a parameter's other handles, or a view's whole tensor.
Tensor& alter(const char* op, Tensor& a, const Operand& b,
              Tensor (*anew)(const Operand&, const Operand&),
              Tensor (*in_place)(const Tensor&, const Operand&)) {
  if (!needs_grad(a) && !needs_grad(b.tensor())) {
    in_place(a, b);
    return a;
  }
  const Tensor result = anew(a, b);
  if (needs_grad(a) && a.is_leaf())
    fail("{}: a leaf that requires a gradient can only change under NoGrad", op);
  if (a.is_leaf() && a.dim() > 0 && !spans_storage(a))
    fail("{}: autograd does not follow a write to part of a tensor; use cat() or scatter()", op);
  return a = in_place_of(op, a, result);
}

}  // namespace

Tensor operator+(const Operand& a, const Operand& b) { return add("add", a, b, 1); }
Tensor operator-(const Operand& a, const Operand& b) { return add("sub", a, b, -1); }
Tensor operator-(const Tensor& x) { return x * -1; }

Tensor operator*(const Operand& a, const Operand& b) {
  const Tensor y = map("mul", result_dtype("mul", a, b), Fn::mul, {a, b});
  return record_binary("mul", y, a, b, {kept_for(a, b), kept_for(b, a)},
                       [](int side, const Tensor& g, const Operand& a, const Operand& b) {
                         return g * (side == 0 ? b : a);
                       });
}

Tensor operator/(const Operand& a, const Operand& b) {
  const Tensor y = map("div", floating_dtype("div", a, b), Fn::div, {a, b});
  return record_binary("div", y, a, b, {kept_for(a, b), b.tensor()},
                       [](int side, const Tensor& g, const Operand& a, const Operand& b) {
                         return side == 0 ? g / b : map("div", g.dtype(), Fn::div_grad, {g, a, b});
                       });
}

Tensor pow(const Operand& base, const Operand& exponent) {
  const DType dtype = result_dtype("pow", base, exponent);
  if (!is_floating(dtype)) fail("pow: the base or the exponent must be floating");
  const Tensor y = map("pow", dtype, Fn::pow, {base, exponent});
  return record_binary("pow", y, base, exponent, {base.tensor(), exponent.tensor()},
                       [](int side, const Tensor& g, const Operand& a, const Operand& b) {
                         return map("pow", g.dtype(),
                                    side == 0 ? Fn::pow_base_grad : Fn::pow_exponent_grad,
                                    {g, a, b});
                       });
}

Tensor operator+=(const Tensor& a, const Operand& b) { return a.add_(b); }
Tensor operator-=(const Tensor& a, const Operand& b) { return a.add_(b, -1); }
Tensor operator*=(const Tensor& a, const Operand& b) { return a.mul_(b); }
Tensor operator/=(const Tensor& a, const Operand& b) {
  return a.copy_(in_place_of("/=", a, a / b));
}

Tensor& operator+=(Tensor& a, const Operand& b) { return alter("+=", a, b, operator+, operator+=); }
Tensor& operator-=(Tensor& a, const Operand& b) { return alter("-=", a, b, operator-, operator-=); }
Tensor& operator*=(Tensor& a, const Operand& b) { return alter("*=", a, b, operator*, operator*=); }
Tensor& operator/=(Tensor& a, const Operand& b) { return alter("/=", a, b, operator/, operator/=); }

Tensor maximum(const Operand& a, const Operand& b) {
  return extremum("maximum", Fn::maximum, a, b);
}

Tensor minimum(const Operand& a, const Operand& b) {
  return extremum("minimum", Fn::minimum, a, b);
}

Tensor logaddexp(const Operand& a, const Operand& b) {
  const char* op = "logaddexp";
  const Tensor y = map(op, floating_dtype(op, a, b), Fn::logaddexp, {a, b});
  return record_binary(op, y, a, b, {a.tensor(), b.tensor()},
                       [op](int side, const Tensor& g, const Operand& a, const Operand& b) {
                         return map(op, g.dtype(), Fn::logaddexp_grad,
                                    {g, side == 0 ? a : b, side == 0 ? b : a});
                       });
}

Tensor where(const Tensor& condition, const Operand& a, const Operand& b) {
  require_defined("where", condition, "condition");
  if (condition.dtype() != DType::boolean) {
    fail("where: condition must be boolean, but is {}", condition.dtype());
  }
  const Tensor y = map("where", result_dtype("where", a, b), Fn::where, {condition, a, b});
  // The condition travels in the first operand's place.
  return record_binary("where", y, a, b, {condition, {}},
                       [](int side, const Tensor& g, const Operand& kept, auto&&) {
                         return side == 0 ? where(kept.tensor(), g, 0) : where(kept.tensor(), 0, g);
                       });
}

Tensor masked_fill(const Tensor& x, const Tensor& mask, const Operand& value) {
  require_defined("masked_fill", x);
  return in_place_of("masked_fill", x, where(mask, value, x));
}

bool allclose(const Tensor& a, const Tensor& b, double rtol, double atol, bool equal_nan) {
  require_same_device("allclose", a, "a", b, "b");
  if (!(rtol >= 0 && atol >= 0)) fail("allclose: rtol and atol cannot be {} and {}", rtol, atol);
  const Tensor x = a.detach().to(DType::f64), y = b.detach().to(DType::f64), gap = abs(x - y);
  // An infinity is close to itself alone, however large the tolerance.
  Tensor close = logical_or(
      x == y, logical_and(gap <= atol + rtol * abs(y), gap < kernels::infinity<double>()));
  if (equal_nan) close = logical_or(close, logical_and(x != x, y != y));
  return sum(close).item<Int>() == close.numel();
}

Tensor operator==(const Operand& a, const Operand& b) { return compare("eq", Fn::equal, a, b); }
Tensor operator!=(const Operand& a, const Operand& b) { return compare("ne", Fn::not_equal, a, b); }
Tensor operator<(const Operand& a, const Operand& b) { return compare("lt", Fn::less, a, b); }
Tensor operator>(const Operand& a, const Operand& b) { return compare("gt", Fn::less, b, a); }
Tensor operator<=(const Operand& a, const Operand& b) {
  return compare("le", Fn::less_equal, a, b);
}
Tensor operator>=(const Operand& a, const Operand& b) {
  return compare("ge", Fn::less_equal, b, a);
}

Tensor logical_and(const Tensor& a, const Tensor& b) {
  return compare("logical_and", Fn::logical_and, a, b);
}

Tensor logical_or(const Tensor& a, const Tensor& b) {
  return compare("logical_or", Fn::logical_or, a, b);
}

Tensor logical_not(const Tensor& x) { return compare("logical_not", Fn::equal, x, 0); }

}  // namespace fusel
