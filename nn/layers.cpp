#include <fusel/nn/layers.h>
#include <fusel/ops/indexing.h>
#include <fusel/ops/linear.h>
#include <fusel/ops/norm.h>
#include <fusel/ops/sampling.h>
#include <fusel/ops/views.h>
#include <fusel/tensor/factories.h>
#include <fusel/tensor/random.h>

#include <cmath>

namespace fusel::nn {

Linear::Linear(std::int64_t in_features, std::int64_t out_features, bool with_bias) {
  const double bound = in_features > 0 ? 1 / std::sqrt(in_features) : 0;
  const auto uniform = [&](const Shape& shape) { return rand(shape).add_(-0.5).mul_(2 * bound); };
  weight = uniform({out_features, in_features});
  if (with_bias) bias = uniform({out_features});
  register_parameter("weight", &weight);
  register_parameter("bias", &bias);
}

Linear::Linear(Tensor given_weight, Tensor given_bias, Layout layout)
    : weight(std::move(given_weight)), bias(std::move(given_bias)), layout_(layout) {
  register_parameter("weight", &weight);
  register_parameter("bias", &bias);
}

Tensor Linear::matrix() const {
  return layout_ == Layout::out_in ? weight : transpose(weight, 0, 1);
}

Tensor Linear::operator()(const Tensor& x) const { return linear(x, matrix(), bias); }

Embedding::Embedding(std::int64_t count, std::int64_t width) : Embedding(randn({count, width})) {}

Embedding::Embedding(Tensor given_weight, std::optional<std::int64_t> padding_idx)
    : weight(std::move(given_weight)), padding_idx(padding_idx) {
  register_parameter("weight", &weight);
}

Tensor Embedding::operator()(const Tensor& ids) const {
  return embedding(weight, ids, padding_idx);
}

LayerNorm::LayerNorm(std::int64_t width, double eps)
    : LayerNorm(ones({width}), zeros({width}), eps) {}

LayerNorm::LayerNorm(Tensor given_weight, Tensor given_bias, double eps)
    : weight(std::move(given_weight)), bias(std::move(given_bias)), eps(eps) {
  register_parameter("weight", &weight);
  register_parameter("bias", &bias);
}

Tensor LayerNorm::operator()(const Tensor& x) const { return layer_norm(x, weight, bias, eps); }

RMSNorm::RMSNorm(std::int64_t width, double eps) : RMSNorm(ones({width}), eps) {}

RMSNorm::RMSNorm(Tensor given_weight, double eps) : weight(std::move(given_weight)), eps(eps) {
  register_parameter("weight", &weight);
}

Tensor RMSNorm::operator()(const Tensor& x) const { return rms_norm(x, weight, eps); }

Tensor Dropout::operator()(const Tensor& x) const { return dropout(x, p, is_training()); }

}  // namespace fusel::nn
