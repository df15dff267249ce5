#pragma once
// The one transformer block, which every family is a specification of.

#include <fusel/nn/layers.h>
#include <fusel/nn/models/kv_cache.h>
#include <fusel/nn/models/spec.h>

#include <map>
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
  bool plus_one_;
};

/// What the layers of one forward pass share.
struct Pass {
  /// Without this, there is one plain op for each step, and so a rounding after each.
  bool fused = true;
  std::vector<std::int64_t> documents{};  // These are as in AttentionMask.
  std::map<const Rope*, Rope::Tables> rope{};
};

/// x += attention(norm(x)), and then x += mlp(norm(x)), for x of [batch, time, hidden_size].
class Block : public Module {
 public:
  /// `make` gets the names within the block, in the order in which they are registered.
  Block(const ModelSpec& model, const LayerSpec& layer, const MakeParameter& make);

  Tensor operator()(const Tensor& x, const Pass& pass, KvCache* cache = nullptr) const;

 private:
  using OptionalNorm = std::unique_ptr<Norm>;

  // These give what goes into the output projection, and into the down projection.
  Tensor attention(const Tensor& x, const Pass& pass, KvCache* cache) const;
  Tensor mlp(const Tensor& x, bool fused) const;

  Qkv project_apart(const Tensor& x) const;
  /// residual + residual_scale · norm(projection(x)).
  Tensor add(const Tensor& residual, const Linear& projection, const OptionalNorm& norm,
             const Tensor& x, bool fused) const;

  LayerSpec spec_;
  OptionalNorm attention_norm_, attention_output_norm_, mlp_norm_, mlp_output_norm_, q_norm_,
      k_norm_;
  std::unique_ptr<Linear> qkv_, q_, k_, v_, output_, gate_up_, gate_, up_, down_;  // Some are null.
  bool transposed_;
  double residual_scale_;
};

}  // namespace fusel::nn
