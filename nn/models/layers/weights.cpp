#include <fusel/nn/detail/state.h>
#include <fusel/nn/models/layers/weights.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/copies.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/norm.h>

#include <cmath>

namespace fusel::nn {
namespace {

/// Moves tensors so that they lie end to end, where packed_linear() need not copy them.
void pack(const std::vector<Tensor>& parts) {
  if (parts.size() < 2) return;
  const NoGrad no_grad;
  const Tensor whole = cat(parts, 0);
  for (Int first = 0; const Tensor& part : parts) {
    swap_elements(part, narrow(whole, 0, first, part.size(0)));
    first += part.size(0);
  }
}

}  // namespace

Shape WeightInfo::shape() const {
  Shape all;
  for (const std::vector<Dim>& parts : dims) {
    Int size = 0;
    for (const Dim& part : parts) size += part.size;
    all = all.appending(size);
  }
  return all;
}

Norm::Norm(const Loader& loader, const std::string& name, Dim width, NormSpec given)
    : spec(given), weight_name(loader.prefix + name + ".weight"), axis(width.axis) {
  if (name.empty()) return;
  weight = loader.parameter(name + ".weight", {{width}}, {.mean = 1 - spec.offset});
  if (spec.centers) bias = loader.parameter(name + ".bias", {{width}}, {});
}

Tensor Norm::operator()(const Tensor& x, Trace* trace) const {
  if (!exists()) return x;
  if (trace != nullptr) trace->norms.emplace_back(this, x);
  if (spec.centers) return layer_norm(x, weight, bias, spec.eps);
  return rms_norm(x, weight, {.eps = spec.eps, .offset = spec.offset});
}

Tensor Norm::add_to(const Tensor& stream, double scale, const Tensor& x, Trace* trace) const {
  if (spec.centers || scale != 1) return stream + (*this)(x, trace) * scale;
  if (trace != nullptr) trace->norms.emplace_back(this, x);
  return rms_norm(x, weight, {.eps = spec.eps, .offset = spec.offset, .residual = stream});
}

Projection::Projection(const Loader& loader, const std::vector<std::string>& names,
                       const Options& o)
    : transposed_(loader.model.names.transposed) {
  const ModelSpec& model = loader.model;
  const bool quantized = model.quantized && !o.exact;
  // As in GPT-2, what adds to the residual stream starts smaller the more layers there are.
  const double shrink = o.adds_to_residual ? std::sqrt(2 * model.layers.size()) : 1;
  for (std::size_t i = 0; i < names.size(); ++i) {
    const std::vector<Dim> in{o.in}, out = names.size() > 1 ? std::vector{o.outs[i]} : o.outs;
    weights_.push_back(loader.parameter(
        names[i] + ".weight", transposed_ ? std::vector{in, out} : std::vector{out, in},
        {.deviation = model.initializer_range / shrink}, quantized));
    if (o.bias) biases_.push_back(loader.parameter(names[i] + ".bias", {out}, {}, quantized));
    const Shape& shape = weights_[i].shape();
    if (quantized && (shape[0] % 16 != 0 || shape[1] % 16 != 0))
      fail("FP8 needs sizes that are multiples of 16, but {}{} is {}", loader.prefix, names[i],
           shape);
  }
  if (!transposed_) pack(weights_);
  pack(biases_);
  if (!quantized) return;
  fp8_ = quantize_rows({fusel::stacked(weights())});
  weights_.clear();
}

std::vector<Tensor> Projection::weights() const {
  if (!transposed_) return weights_;
  std::vector<Tensor> all(weights_.size());
  std::ranges::transform(weights_, all.begin(), flipped);
  return all;
}

StackedWeights Projection::stacked() const {
  if (weights_.empty()) return {fp8_.bytes, fp8_.scales};
  return {fusel::stacked(weights())};
}

Tensor Projection::operator()(const Units& x, const Tensor& residual, double scale) const {
  return weights_.empty() ? project(x, fp8_, fusel::stacked(biases_), residual, scale)
                          : project(x.values, weights(), biases_, residual, scale);
}

Units Projection::gated(const Tensor& x, Activation activation) const {
  return weights_.empty() ? Units{{}, (*this)({x}), activation}
                          : Units{linear_glu(x, weights(), biases_, activation)};
}

}  // namespace fusel::nn
