#include <fusel/nn/layers.h>
#include <fusel/ops/indexing.h>
#include <fusel/ops/norm.h>
#include <fusel/ops/products.h>
#include <fusel/tensor/factories.h>
#include <fusel/tensor/random.h>

#include <cmath>

namespace fusel::nn {

Linear::Linear(std::int64_t in_features, std::int64_t out_features, bool with_bias) {
  const double bound = in_features > 0 ? 1 / std::sqrt(in_features) : 0;
  const auto uniform = [&](const Shape& shape) { return rand(shape).add_(-0.5).mul_(2 * bound); };
  weight = register_parameter("weight", uniform({out_features, in_features}));
  if (with_bias) bias = register_parameter("bias", uniform({out_features}));
}

Tensor Linear::operator()(const Tensor& x) const { return linear(x, weight, bias); }

Embedding::Embedding(std::int64_t count, std::int64_t width)
    : weight(register_parameter("weight", randn({count, width}))) {}

Tensor Embedding::operator()(const Tensor& ids) const { return embedding(weight, ids); }

LayerNorm::LayerNorm(std::int64_t width, double eps)
    : weight(register_parameter("weight", ones({width}))),
      bias(register_parameter("bias", zeros({width}))),
      eps(eps) {}

Tensor LayerNorm::operator()(const Tensor& x) const { return layer_norm(x, weight, bias, eps); }

RMSNorm::RMSNorm(std::int64_t width, double eps)
    : weight(register_parameter("weight", ones({width}))), eps(eps) {}

Tensor RMSNorm::operator()(const Tensor& x) const { return rms_norm(x, weight, eps); }

}  // namespace fusel::nn
