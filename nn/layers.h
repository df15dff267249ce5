#pragma once
// Layers start in f32 on the CPU, with PyTorch's initial values. Module::to() moves them.

#include <fusel/losses/losses.h>
#include <fusel/nn/module.h>

namespace fusel::nn {

class Linear : public Module {
 public:
  Linear(std::int64_t in_features, std::int64_t out_features, bool with_bias = true);

  Tensor operator()(const Tensor& x) const;
  /// The same logits, left for a loss to compute.
  Head head(const Tensor& hidden) const { return {hidden, weight, bias}; }

  Tensor weight;  ///< [out, in]
  Tensor bias;    ///< [out], or undefined
};

class Embedding : public Module {
 public:
  Embedding(std::int64_t count, std::int64_t width);

  Tensor operator()(const Tensor& ids) const;
  /// An output layer tied to this table.
  Head head(const Tensor& hidden) const { return {hidden, weight}; }

  Tensor weight;  ///< [count, width]
};

class LayerNorm : public Module {
 public:
  explicit LayerNorm(std::int64_t width, double eps = 1e-5);

  Tensor operator()(const Tensor& x) const;

  Tensor weight, bias;
  double eps;
};

class RMSNorm : public Module {
 public:
  explicit RMSNorm(std::int64_t width, double eps = 1e-6);

  Tensor operator()(const Tensor& x) const;

  Tensor weight;
  double eps;
};

}  // namespace fusel::nn
