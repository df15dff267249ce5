// linear(), add_linear() and packed_linear() are one op. With W its weights stacked to [out, in]:
//
//   y = s x · Wᵀ + bias + residual,   dx = s g · W,   dW = s gᵀ · x,   dbias = Σ g over the rows

#include <fusel/ops/arithmetic.h>
#include <fusel/ops/copies.h>
#include <fusel/ops/detail/projection.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/linear.h>

namespace fusel {
namespace {

/// Rows of an odd length are not aligned, so such a GEMM works in a padded copy.
bool is_odd(const Tensor& weight) { return size_of(weight.dtype()) == 2 && odd_rows(weight) > 0; }

void forward_into(const Tensor& y, const Tensor& x, const Tensor& weight, const Tensor& bias,
                  const Tensor& residual, double scale) {
  if (!is_odd(weight)) return affine_into(y, x, flipped(weight), bias, residual, scale);
  const Tensor padded = workspace(y.size(0), y.size(1), y.dtype(), y.device());
  in_aligned_parts(weight, [&](Int first, Int count) {
    const auto part = [&](const Tensor& all, int dim) {
      return all.defined() ? narrow(all, dim, first, count) : all;
    };
    affine_into(part(padded, 1), x, flipped(part(weight, 0)), part(bias, 0), part(residual, 1),
                scale);
  });
  y.copy_(padded);
}

/// The op's inputs are x, the residual, the weights and the biases. It saves x and the weights.
struct LinearBackward {
  static constexpr std::size_t first_weight = 2;

  Shape x_shape;
  DType dtype;
  std::vector<Int> starts;  // Where each weight's rows start, and where the last ones end.
  double scale;
  bool has_bias, odd;
  bool column_major;  // A weight that came in transposed can adopt a gradient that is laid out so.

  std::size_t parts() const { return starts.size() - 1; }
  Tensor part(const Tensor& all, int dim, std::size_t i) const {
    return narrow(all, dim, starts[i], starts[i + 1] - starts[i]);
  }

  Tensor input_gradient(const Backward& pass, const Tensor& g) const {
    Tensors weights;
    for (std::size_t i = 0; i < parts(); ++i) weights.push_back(pass.saved(1 + i));
    const Tensor weight = stacked(weights);
    Tensor dx = empty(x_shape, odd ? compute_dtype(dtype) : dtype, g.device());
    if (!odd) return gemm_into(as_rows(dx), g, weight, scale), dx;
    in_aligned_parts(weight, [&](Int first, Int count) {
      gemm_into(as_rows(dx), narrow(g, 1, first, count), narrow(weight, 0, first, count), scale,
                first > 0 ? 1 : 0);
    });
    return dx;
  }

  void weight_gradient_into(const Tensor& out, const Tensor& g, const Tensor& x,
                            double beta) const {
    in_aligned_parts(out, [&](Int first, Int count) {
      gemm_into(narrow(out, 0, first, count), flipped(narrow(g, 1, first, count)), x, scale, beta);
    });
  }

  Tensor weight_gradient(const Tensor& g, const Tensor& x) const {
    if (column_major) {
      const Tensor dw = empty({x.size(1), g.size(1)}, dtype, g.device());
      gemm_into(dw, flipped(x), g, scale);
      return flipped(dw);
    }
    Tensor dw = empty({g.size(1), x.size(1)}, dtype, g.device());
    weight_gradient_into(dw, g, x, 0);
    return dw;
  }

  Grads operator()(const Backward& pass) const {
    const Tensor upstream = as_rows(pass.grad());
    const Tensor g = odd ? workspace(upstream.size(0), upstream.size(1), dtype, upstream.device())
                               .copy_(upstream)
                         : blas_readable(upstream.to(dtype));
    Grads grads(first_weight + parts() * (has_bias ? 2 : 1));
    if (pass.needs_grad(0)) grads[0] = input_gradient(pass, g);
    if (pass.needs_grad(1)) grads[1] = pass.grad();
    const Tensor x = as_rows(pass.saved(0));
    Tensor dw, dbias;
    for (std::size_t i = 0; i < parts(); ++i) {
      const std::size_t weight = first_weight + i, bias = weight + parts();
      const auto add = [&](const Tensor& sum) {
        // A sum of the weight's own dtype would round otherwise than when a gradient is added.
        if (sum.dtype() == dtype) return false;
        weight_gradient_into(sum, part(g, 1, i), x, 1);
        return true;
      };
      if (pass.needs_grad(weight) && !pass.add_in_place(weight, add)) {
        if (!dw.defined()) dw = weight_gradient(g, x);
        grads[weight] = part(dw, 0, i);
      }
      if (!pass.needs_grad(bias)) continue;
      if (!dbias.defined()) dbias = sum_of_rows(upstream);
      grads[bias] = part(dbias, 0, i);
    }
    return grads;
  }
};

Tensor apply(const char* op, const Tensor& x, const Tensors& weights, const Tensors& biases,
             const Tensor& residual, std::optional<DType> asked, double scale = 1) {
  require_floating(op, x);
  if (weights.empty() || (!biases.empty() && biases.size() != weights.size()))
    fail("{}: there are {} weights and {} biases", op, weights.size(), biases.size());
  Int columns = 0;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const Tensor& weight = weights[i];
    require_alike(op, x, "input", weight, "weight");
    if (x.dim() == 0 || weight.dim() != 2 || x.size(-1) != weight.size(1))
      fail("{}: input {} and weight {} must be [..., in] and [out, in]", op, x.shape(),
           weight.shape());
    columns += weight.size(0);
    if (biases.empty()) continue;
    require_floating(op, biases[i], "bias");
    require_same_device(op, x, "input", biases[i], "bias");
    require_shape(op, biases[i], "bias", {weight.size(0)});
  }
  const Shape shape = x.shape().with(x.dim() - 1, columns);
  if (residual.defined()) {
    require_alike(op, x, "input", residual, "residual");
    require_shape(op, residual, "residual", shape);
  }
  const DType out = asked.value_or(x.dtype());
  if (!is_floating(out)) fail("{}: dtype must be floating, but is {}", op, out);

  const Tensor y = empty(shape, out == x.dtype() ? out : compute_dtype(x.dtype()), x.device());
  {
    const NoGrad no_grad;
    forward_into(as_rows(y), as_rows(x), stacked(weights), stacked(biases), as_rows(residual),
                 scale);
  }
  return record_linear(op, y, x, weights, biases, residual, scale).to(out);
}

Tensors listed(const Tensor& bias) { return bias.defined() ? Tensors{bias} : Tensors{}; }

}  // namespace

Tensor stacked(const Tensors& parts) {
  if (parts.size() < 2) return parts.empty() ? Tensor{} : parts[0];
  const TensorImpl& first = impl(parts[0]);
  Int rows = 0, offset = first.offset;
  for (const Tensor& part : parts) {
    if (impl(part).storage != first.storage || impl(part).offset != offset || !part.is_contiguous())
      return cat(parts, 0);
    rows += part.size(0);
    offset += part.numel();
  }
  const Shape shape = first.shape.with(0, rows);
  return alias(parts[0], shape, contiguous_strides(shape));
}

Tensor record_linear(const char* op, const Tensor& y, const Tensor& x, const Tensors& weights,
                     const Tensors& biases, const Tensor& residual, double scale) {
  Recording recording{.inputs = {x, residual},
                      .saved = {std::ranges::any_of(weights, needs_grad) ? x : Tensor{}}};
  std::vector<Int> starts{0};
  for (const Tensor& weight : weights) {
    recording.inputs.push_back(weight);
    recording.saved.push_back(needs_grad(x) ? weight : Tensor{});
    starts.push_back(starts.back() + weight.size(0));
  }
  recording.inputs.insert(recording.inputs.end(), biases.begin(), biases.end());
  return record(op, y, recording,
                LinearBackward{.x_shape = x.shape(),
                               .dtype = x.dtype(),
                               .starts = std::move(starts),
                               .scale = scale,
                               .has_bias = !biases.empty(),
                               .odd = weights.size() == 1 && is_odd(weights[0]),
                               .column_major = weights.size() == 1 && weights[0].stride(1) != 1});
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias,
              std::optional<DType> dtype) {
  return apply("linear", x, {weight}, listed(bias), {}, dtype);
}

Tensor add_linear(const Tensor& residual, const Tensor& x, const Tensor& weight,
                  const Tensor& bias) {
  require_defined("add_linear", residual, "residual");
  return apply("add_linear", x, {weight}, listed(bias), residual, {});
}

Tensor packed_linear(const Tensor& x, const Tensors& weights, const Tensors& biases) {
  return apply("packed_linear", x, weights, biases, {}, {});
}

Tensor project(const Tensor& x, const Tensors& weights, const Tensors& biases,
               const Tensor& residual, double scale) {
  Tensors scaled = biases;
  for (Tensor& bias : scaled) bias = scale == 1 ? bias : bias * scale;
  return apply("packed_linear", x, weights, scaled, residual, {}, scale);
}

}  // namespace fusel
