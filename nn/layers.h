#pragma once
// A layer that is made from sizes starts in f32 on the CPU, with PyTorch's initial values, and
// Module::to() moves it. One that is made from tensors takes those as its parameters.
// To tie or replace a parameter, assign a leaf to its member before making the optimizer.

#include <fusel/losses/losses.h>
#include <fusel/nn/module.h>

namespace fusel::nn {

class Linear : public Module {
 public:
  /// GPT-2 stores its weights as [in, out].
  enum class Layout : std::uint8_t { out_in, in_out };

  Linear(std::int64_t in_features, std::int64_t out_features, bool with_bias = true);
  explicit Linear(Tensor given_weight, Tensor given_bias = {}, Layout layout = Layout::out_in);

  Tensor operator()(const Tensor& x) const;
  /// The same logits, left for a loss to compute.
  Head head(const Tensor& hidden) const { return {hidden, matrix(), bias}; }

  /// The weight as [out, in], whatever the layout.
  Tensor matrix() const;

  Tensor weight;  ///< [out, in], unless the layout says otherwise
  Tensor bias;    ///< [out], or undefined

 private:
  Layout layout_ = Layout::out_in;
};

class Embedding : public Module {
 public:
  Embedding(std::int64_t count, std::int64_t width);
  explicit Embedding(Tensor given_weight, std::optional<std::int64_t> padding_idx = {});

  Tensor operator()(const Tensor& ids) const;
  /// An output layer tied to this table.
  Head head(const Tensor& hidden) const { return {hidden, weight}; }

  Tensor weight;                            ///< [count, width]
  std::optional<std::int64_t> padding_idx;  ///< This row gets no gradient from the look-up.
};

class LayerNorm : public Module {
 public:
  explicit LayerNorm(std::int64_t width, double eps = 1e-5);
  LayerNorm(Tensor given_weight, Tensor given_bias, double eps = 1e-5);

  Tensor operator()(const Tensor& x) const;

  Tensor weight, bias;
  double eps;
};

class RMSNorm : public Module {
 public:
  explicit RMSNorm(std::int64_t width, double eps = 1e-6);
  explicit RMSNorm(Tensor given_weight, double eps = 1e-6);

  Tensor operator()(const Tensor& x) const;

  Tensor weight;
  double eps;
};

/// dropout() while the module is training.
class Dropout : public Module {
 public:
  explicit Dropout(double p = 0.5) : p(p) {}

  Tensor operator()(const Tensor& x) const;

  double p;
};

}  // namespace fusel::nn
