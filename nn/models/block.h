#pragma once
// The one transformer block, which every family is a specification of.

#include <fusel/nn/layers.h>
#include <fusel/nn/models/spec.h>

#include <variant>

namespace fusel::nn {

/// How a new parameter starts. With a deviation of 0 it is constant.
struct Init {
  double mean = 0, deviation = 0;
};

/// Gives the parameter of this name and shape, either new or from a file.
using MakeParameter = std::function<Tensor(const std::string& name, const Shape& shape, Init init)>;

/// The layer that a NormSpec asks for.
class Norm {
 public:
  Norm(NormSpec spec, std::int64_t width, const std::string& name, const MakeParameter& make);

  Tensor operator()(const Tensor& x) const;
  Module& module();

 private:
  std::variant<LayerNorm, RMSNorm> layer_;
};

/// x += attention(norm(x)), and then x += mlp(norm(x)), for x of [batch, time, hidden_size].
class Block : public Module {
 public:
  /// `make` gets the names within the block, in the order in which they are registered.
  Block(const ModelSpec& model, const LayerSpec& layer, const MakeParameter& make);

  Tensor operator()(const Tensor& x) const;
  /// The same function with one plain op for each step, and so with a rounding after each.
  Tensor unfused(const Tensor& x) const;

 private:
  // These give what goes into the output projection, and into the down projection.
  Tensor attention(const Tensor& x) const;
  Tensor unfused_attention(const Tensor& x) const;
  Tensor mlp(const Tensor& x) const;
  Tensor unfused_mlp(const Tensor& x) const;

  LayerSpec spec_;
  std::unique_ptr<Norm> attention_norm_, mlp_norm_;
  std::unique_ptr<Linear> qkv_, q_, k_, v_, output_, gate_, up_, down_;  // Some are null.
  bool transposed_;
};

}  // namespace fusel::nn
