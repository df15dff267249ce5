#pragma once
// What holds a layer's weights. These types settle how a checkpoint names, packs and transposes
// them, so that no forward pass knows of it.

#include <fusel/nn/models/spec.h>
#include <fusel/ops/detail/projection.h>

namespace fusel::nn {

/// How a new parameter starts. With a deviation of 0 it is constant.
struct Init {
  double mean = 0, deviation = 0;
};

/// What a dimension of a weight runs over, as far as pruning can cut it.
enum class Axis : std::uint8_t { other, channels, neurons, queries, keys };

struct Dim {
  Int size;
  Axis axis = Axis::other;
};

struct WeightInfo {
  Shape shape() const;

  std::string name;
  /// Each dimension is a list of parts that lie end to end, such as q, k and v.
  std::vector<std::vector<Dim>> dims;
  Init init;
  std::optional<Int> layer;
  bool quantized;  // Whether it is only read to be held in FP8, and so is no parameter.
};

/// Gives a parameter: a new one, one from a file, or one that is cut from another model's.
using MakeParameter = std::function<Tensor(const WeightInfo&)>;

/// Where parameters come from, while a model is built.
struct Loader {
  Tensor parameter(const std::string& name, std::vector<std::vector<Dim>> dims, Init init,
                   bool quantized = false) const {
    return make({prefix + name, std::move(dims), init, layer, quantized});
  }
  Dim hidden() const { return {model.hidden_size, Axis::channels}; }

  const ModelSpec& model;
  const MakeParameter& make;
  std::string prefix{};  // of the names, with its dot
  std::optional<Int> layer{};
};

struct Norm;
class Projection;

/// What half a layer has computed on its way, for pruning.
struct Trace {
  std::vector<std::pair<const Norm*, Tensor>> norms;  // each with its input
  const Projection* output = nullptr;
  Tensor units;  // the input of that projection: the heads' results, or the neurons
  /// The last tensor that is linear in its weight: result = gain · units · weightᵀ + the rest.
  Tensor result;
  double gain = 1;
  bool result_is_stream = true;  // It is not if a norm comes between.
};

/// A norm without a name is one that the family lacks, and does nothing.
struct Norm {
  Norm(const Loader& loader, const std::string& name, Dim width, NormSpec given);

  bool exists() const { return weight.defined(); }
  Tensor operator()(const Tensor& x, Trace* trace = nullptr) const;
  /// stream + scale · norm(x), in one kernel for an RMSNorm without a scale.
  Tensor add_to(const Tensor& stream, double scale, const Tensor& x, Trace* trace) const;

  NormSpec spec;
  std::string weight_name;
  Axis axis;
  Tensor weight, bias;
};

/// Linear maps of one input, such as q, k and v. Their weights lie end to end, for a single GEMM.
class Projection {
 public:
  struct Options {
    Dim in;
    std::vector<Dim> outs;
    bool bias = false;
    bool adds_to_residual = false;
    bool exact = false;  // Whether it stays out of FP8, as small maps that steer others do.
  };

  /// There is a name for each map, or one name if the checkpoint has them in one weight.
  Projection(const Loader& loader, const std::vector<std::string>& names, const Options& options);

  /// Each is [out, in]. In FP8 there are none.
  std::vector<Tensor> weights() const;
  StackedWeights stacked() const;

  /// residual + scale · the results side by side.
  Tensor operator()(const Units& x, const Tensor& residual = {}, double scale = 1) const;
  /// activation(the first half of the results) · the second.
  Units gated(const Tensor& x, Activation activation) const;

 private:
  std::vector<Tensor> weights_, biases_;
  bool transposed_;
  Fp8Rows fp8_;  // This stands for all the weights in a quantized model.
};

}  // namespace fusel::nn
