#pragma once
// The modules that hold a layer's weights. They settle how a checkpoint names, packs and transposes
// those, so that no forward pass knows of it.

#include <fusel/nn/layers.h>
#include <fusel/nn/models/spec.h>

namespace fusel::nn {

/// How a new parameter starts. With a deviation of 0 it is constant.
struct Init {
  double mean = 0, deviation = 0;
};

/// Gives the parameter of this name and shape, either new or from a file.
using MakeParameter = std::function<Tensor(const std::string& name, const Shape& shape, Init init)>;

/// Where parameters come from and go to, while a model is built.
struct Loader {
  const ModelSpec& model;
  const MakeParameter& make;
  Module& owner;
  std::string prefix{};  // of the owner, with its dot
};

/// A norm without a name is one that the family lacks, and does nothing.
class Norm : public Module {
 public:
  Norm(const Loader& loader, const std::string& name, NormSpec spec, Int width);

  bool exists() const { return weight_.defined(); }
  Tensor operator()(const Tensor& x) const;

 private:
  NormSpec spec_;
  Tensor weight_, bias_;
};

/// Linear maps of one input, such as q, k and v. Their weights lie end to end, for a single GEMM.
class Projection {
 public:
  struct Options {
    Int in;
    std::vector<Int> outs;
    bool bias;
    bool adds_to_residual = false;
  };

  /// There is a name for each map, or one name if the checkpoint has them in one weight.
  Projection(const Loader& loader, const std::vector<std::string>& names, const Options& options);

  /// Each weight is [out, in]. There is a bias for each, or none at all.
  std::vector<Tensor> weights() const;
  std::vector<Tensor> biases() const;

  /// The results side by side.
  Tensor operator()(const Tensor& x) const;
  /// The result of one map, which must have a name of its own.
  Tensor operator()(const Tensor& x, std::size_t map) const { return linears_.at(map)(x); }

 private:
  std::deque<Linear> linears_;
};

}  // namespace fusel::nn
