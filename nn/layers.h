#pragma once
// A layer that is made from sizes starts in f32 on the CPU, with PyTorch's initial values, and
// Module::to() moves it. One that is made from tensors takes those as its parameters.
// To tie or replace a parameter, assign a leaf to its member before making the optimizer.

#include <fusel/losses/losses.h>
#include <fusel/nn/module.h>
#include <fusel/ops/indexing.h>
#include <fusel/ops/linear.h>
#include <fusel/ops/norm.h>
#include <fusel/ops/sampling.h>
#include <fusel/tensor/factories.h>
#include <fusel/tensor/random.h>

#include <cmath>

namespace fusel::nn {

class Linear : public Module {
 public:
  Linear(std::int64_t in_features, std::int64_t out_features, bool with_bias = true)
      : Linear{uniform({out_features, in_features}, in_features),  // Braces fix the draws' order.
               with_bias ? uniform({out_features}, in_features) : Tensor{}} {}
  explicit Linear(Tensor given_weight, Tensor given_bias = {})
      : weight(std::move(given_weight)), bias(std::move(given_bias)) {
    register_parameter("weight", &weight);
    register_parameter("bias", &bias);
  }

  Tensor operator()(const Tensor& x) const { return linear(x, weight, bias); }
  /// The same logits, left for a loss to compute.
  Head head(const Tensor& hidden) const { return {hidden, weight, bias}; }

  Tensor weight;  ///< [out, in]
  Tensor bias;    ///< [out], or undefined

 private:
  static Tensor uniform(const Shape& shape, std::int64_t in_features) {
    return rand(shape).add_(-0.5).mul_(in_features > 0 ? 2 / std::sqrt(in_features) : 0);
  }
};

class Embedding : public Module {
 public:
  Embedding(std::int64_t count, std::int64_t width) : Embedding(randn({count, width})) {}
  explicit Embedding(Tensor given_weight, std::optional<std::int64_t> padding_idx = {})
      : weight(std::move(given_weight)), padding_idx(padding_idx) {
    register_parameter("weight", &weight);
  }

  Tensor operator()(const Tensor& ids) const { return embedding(weight, ids, padding_idx); }
  /// An output layer tied to this table.
  Head head(const Tensor& hidden) const { return {hidden, weight}; }

  Tensor weight;                            ///< [count, width]
  std::optional<std::int64_t> padding_idx;  ///< This row gets no gradient from the look-up.
};

class LayerNorm : public Module {
 public:
  explicit LayerNorm(std::int64_t width, double eps = 1e-5)
      : LayerNorm(ones({width}), zeros({width}), eps) {}
  LayerNorm(Tensor given_weight, Tensor given_bias, double eps = 1e-5)
      : weight(std::move(given_weight)), bias(std::move(given_bias)), eps(eps) {
    register_parameter("weight", &weight);
    register_parameter("bias", &bias);
  }

  Tensor operator()(const Tensor& x) const { return layer_norm(x, weight, bias, eps); }

  Tensor weight, bias;
  double eps;
};

class RMSNorm : public Module {
 public:
  explicit RMSNorm(std::int64_t width, double eps = 1e-6) : RMSNorm(ones({width}), eps) {}
  explicit RMSNorm(Tensor given_weight, double eps = 1e-6)
      : weight(std::move(given_weight)), eps(eps) {
    register_parameter("weight", &weight);
  }

  Tensor operator()(const Tensor& x) const { return rms_norm(x, weight, eps); }

  Tensor weight;
  double eps;
};

/// dropout() while the module is training.
class Dropout : public Module {
 public:
  explicit Dropout(double p = 0.5) : p(p) {}

  Tensor operator()(const Tensor& x) const { return dropout(x, p, is_training()); }

  double p;
};

}  // namespace fusel::nn
