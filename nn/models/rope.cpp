#include <fusel/nn/models/rope.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/tensor/factories.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>

namespace fusel::nn {
namespace {

using Scaling = std::function<double(double frequency)>;

/// Llama 3 divides the frequencies whose wavelength is long beside its first context by `factor`,
/// keeps those whose wavelength is short, and blends the two in between.
Scaling llama3_scaling(Config& rope, Config& model, std::int64_t max_positions) {
  const double factor = rope.positive("factor");
  const double low = rope.positive("low_freq_factor"), high = rope.positive("high_freq_factor");
  if (high <= low) rope.refuse("high_freq_factor", "must be above low_freq_factor");
  const char* key = "original_max_position_embeddings";
  if (!model[key].is_null()) rope.set(key, model[key]);  // The top level wins in `transformers`.
  const auto context = static_cast<double>(rope.size(key, max_positions));
  return [=](double frequency) {
    const double turns = context * frequency / (2 * std::numbers::pi);
    const double kept = std::clamp((turns - low) / (high - low), 0.0, 1.0);
    return frequency * (kept + (1 - kept) / factor);
  };
}

}  // namespace

Rope::Rope(Config& config, std::int64_t head_dim, std::int64_t max_positions) {
  const char* key = config["rope_scaling"].empty() ? "rope_parameters" : "rope_scaling";
  const Json given = config[key];
  // Objects inside it would be the parameters for each type of layer.
  if (!given.is_null() && (!given.is_object() || std::ranges::any_of(given, &Json::is_object)))
    config.refuse(key, "must be one object of parameters for all layers");
  Config rope(given);
  Json type = rope[rope["rope_type"].is_null() ? "type" : "rope_type"];
  if (type.is_null() && rope["factor"].is_null()) type = "default";
  config.require("partial_rotary_factor", 1);
  rope.require("partial_rotary_factor", 1);
  const double theta = rope.positive("rope_theta", config.positive("rope_theta", 10000));

  Scaling scale;
  if (type == "default") {
    scale = std::identity();
  } else if (type == "linear") {
    scale = [factor = rope.positive("factor")](double frequency) { return frequency / factor; };
  } else if (type == "llama3") {
    scale = llama3_scaling(rope, config, max_positions);
  } else {
    config.refuse(key, "only the types default, linear and llama3 are supported");
  }
  for (std::int64_t i = 0; i < head_dim; i += 2) {
    // The power is taken in f32, as it was when the models were trained.
    const float exponent = static_cast<float>(i) / static_cast<float>(head_dim);
    inv_freq_.push_back(
        static_cast<float>(scale(1 / std::pow(static_cast<float>(theta), exponent))));
  }

  rope.set("rope_type", type);
  Json parameters = rope.completed();
  parameters.erase("type");
  config.set("rope_parameters", parameters);
  parameters.erase("rope_theta");
  config.set("rope_scaling", type == "default" ? Json() : parameters);
  config.set("rope_theta", theta);
}

std::pair<Tensor, Tensor> Rope::tables(std::int64_t time, Device device) const {
  const std::scoped_lock lock(mutex_);
  const std::int64_t pairs = std::ssize(inv_freq_);
  if (!table_.defined() || table_.size(1) < time || table_.device() != device) {
    std::vector<float> values;
    for (const bool sine : {false, true}) {
      for (std::int64_t t = 0; t < time; ++t) {
        for (const float frequency : inv_freq_) {
          const float angle = static_cast<float>(t) * frequency;
          values.push_back(sine ? std::sin(angle) : std::cos(angle));
        }
      }
    }
    table_ = copy_of(from_vector(values, {2, time, pairs}), DType::f32, device);
  }
  return {alias(table_, {time, pairs}, {pairs, 1}),
          alias(table_, {time, pairs}, {pairs, 1}, table_.stride(0))};
}

}  // namespace fusel::nn
