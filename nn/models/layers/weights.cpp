#include <fusel/nn/models/layers/weights.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/copies.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/norm.h>

#include <cmath>

namespace fusel::nn {
namespace {

/// Replaces tensors by views that lie end to end, which packed_linear() need not copy.
void pack(std::vector<Tensor>& parts) {
  if (parts.size() < 2 || !parts[0].defined()) return;
  const Tensor whole = cat(parts, 0);
  for (Int first = 0; Tensor & part : parts) {
    part = narrow(whole, 0, first, part.size(0));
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

Norm::Norm(const Loader& loader, const std::string& name, NormSpec spec, Dim width)
    : spec_(spec), weight_name_(loader.prefix + name + ".weight"), axis_(width.axis) {
  if (name.empty()) return;
  weight_ = loader.parameter(name + ".weight", {{width}}, {.mean = 1 - offset()});
  if (spec.kind == NormSpec::Kind::layer) bias_ = loader.parameter(name + ".bias", {{width}}, {});
  register_parameter("weight", &weight_);
  register_parameter("bias", &bias_);
  loader.owner.register_module(name, *this);
}

Tensor Norm::operator()(const Tensor& x, Trace* trace) const {
  if (!exists()) return x;
  if (trace != nullptr) trace->norms.emplace_back(this, x);
  if (spec_.kind == NormSpec::Kind::layer) return layer_norm(x, weight_, bias_, spec_.eps);
  return rms_norm(x, weight_, {.eps = eps(), .offset = offset()});
}

Tensor Norm::add_to(const Tensor& stream, double scale, const Tensor& x, Trace* trace) const {
  if (spec_.kind == NormSpec::Kind::layer || scale != 1) return stream + (*this)(x, trace) * scale;
  if (trace != nullptr) trace->norms.emplace_back(this, x);
  return rms_norm(x, weight_, {.eps = eps(), .offset = offset(), .residual = stream});
}

Projection::Projection(const Loader& loader, const std::vector<std::string>& names,
                       const Options& o) {
  const ModelSpec& model = loader.model;
  const bool transposed = model.names.transposed;
  // As in GPT-2, what adds to the residual stream starts smaller the more layers there are.
  const double shrink = o.adds_to_residual ? std::sqrt(2 * model.layers.size()) : 1;
  std::vector<Tensor> weights, biases;
  for (std::size_t i = 0; i < names.size(); ++i) {
    const std::vector<Dim> in{o.in}, out = names.size() > 1 ? std::vector{o.outs[i]} : o.outs;
    weights.push_back(loader.parameter(names[i] + ".weight",
                                       transposed ? std::vector{in, out} : std::vector{out, in},
                                       {.deviation = model.initializer_range / shrink}));
    biases.push_back(o.bias ? loader.parameter(names[i] + ".bias", {out}, {}) : Tensor{});
  }
  if (model.quantized && !o.exact) {
    for (std::size_t i = 0; i < names.size(); ++i) {
      if (const Shape& shape = weights[i].shape(); shape[0] % 16 != 0 || shape[1] % 16 != 0)
        fail("FP8 needs sizes that are multiples of 16, but {}{} is {}", loader.prefix, names[i],
             shape);
    }
    fp8_ = quantize_rows({transposed ? transpose(weights[0], 0, 1) : cat(weights, 0)});
    if (o.bias) fp8_bias_ = cat(biases, 0);
    return;
  }
  if (!transposed) pack(weights);
  pack(biases);
  const auto layout = transposed ? Linear::Layout::in_out : Linear::Layout::out_in;
  for (std::size_t i = 0; i < names.size(); ++i)
    loader.owner.register_module(names[i], linears_.emplace_back(weights[i], biases[i], layout));
}

std::vector<Tensor> Projection::weights() const {
  std::vector<Tensor> all(linears_.size());
  std::ranges::transform(linears_, all.begin(), &Linear::matrix);
  return all;
}

StackedWeights Projection::stacked() const {
  if (linears_.empty()) return {fp8_.bytes, fp8_.scales};
  return {fusel::stacked(weights())};
}

std::vector<Tensor> Projection::biases() const {
  std::vector<Tensor> all;
  for (const Linear& linear : linears_) {
    if (linear.bias.defined()) all.push_back(linear.bias);
  }
  return all;
}

Tensor Projection::operator()(const Units& x, const Tensor& residual, double scale) const {
  return linears_.empty() ? project(x, fp8_, fp8_bias_, residual, scale)
                          : project(x, weights(), biases(), residual, scale);
}

Units Projection::gated(const Tensor& x, Activation activation) const {
  return linears_.empty() ? Units{{}, (*this)({x}), activation}
                          : Units{linear_glu(x, weights(), biases(), activation)};
}

}  // namespace fusel::nn
