// From a config's fields to the frequencies of RoPE, as `transformers` computes them.

#include <fusel/io/detail/file.h>
#include <fusel/nn/models/families.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/views.h>
#include <fusel/tensor/factories.h>

#include <algorithm>
#include <cmath>
#include <numbers>

namespace fusel::nn {
namespace {

constexpr const char* context_key = "original_max_position_embeddings";

constexpr Int most_positions = 1 << 24;  // An angle counts them in f32.

/// The power is taken in f32, as it was when the models were trained.
std::vector<float> plain_frequencies(double theta, Int dims) {
  std::vector<float> all;
  for (Int i = 0; i < dims; i += 2) {
    all.push_back(
        1 / std::pow(static_cast<float>(theta), static_cast<float>(i) / static_cast<float>(dims)));
  }
  return all;
}

/// Switching a scaling on leaves max_position_embeddings as it is, so the factor gives the limit.
Int stretched(double context, double factor) {
  return static_cast<Int>(std::min<double>(context * factor, most_positions));
}

/// Dynamic NTK scaling raises theta with the length of a sequence that has outgrown the context.
void scale_dynamic(RopeFrequencies& found, Config& rope, Int context) {
  const double factor = rope.positive("factor"), theta = rope.positive("rope_theta");
  const Int dims = 2 * std::ssize(found.inv_freq);
  found.longest_short = context;
  found.max_positions = most_positions;
  found.inv_freq_at = [=](const Tensor& seq_lens) {
    const Tensor excess = maximum(seq_lens - context, 0).to(DType::f64) / context;
    const double power = static_cast<double>(dims) / static_cast<double>(dims - 2);
    const Tensor thetas = unsqueeze(theta * pow(1 + factor * excess, power), -1).to(DType::f32);
    return 1 / pow(thetas, 2 * arange(dims / 2, DType::f32, seq_lens.device()) / dims);
  };
}

/// Each other scaling stretches the context that a model was first trained on. It moves a frequency
/// towards frequency / factor, by 1 - kept.
float interpolated(double frequency, double factor, double kept) {
  kept = std::clamp(kept, 0.0, 1.0);
  return static_cast<float>(frequency * (kept + (1 - kept) / factor));
}

/// Llama 3 keeps the pairs that make many turns within that context, and interpolates those that
/// make few.
void scale_llama3(RopeFrequencies& found, Config& rope, double context) {
  const double factor = rope.positive("factor");
  const double low = rope.positive("low_freq_factor"), high = rope.positive("high_freq_factor");
  if (high <= low) rope.refuse("high_freq_factor", "must be above low_freq_factor");
  for (float& frequency : found.inv_freq) {
    const double turns = context * frequency / (2 * std::numbers::pi);
    frequency = interpolated(frequency, factor, (turns - low) / (high - low));
  }
}

/// YaRN (Peng et al., 2023) does the same with a ramp over the pairs' numbers, from the pair that
/// makes beta_fast turns to the one that makes beta_slow. It also sharpens the attention.
void scale_yarn(RopeFrequencies& found, Config& rope, double context, double stretch) {
  const double factor = rope.positive("factor", stretch), theta = rope.positive("rope_theta");
  const auto pairs = static_cast<double>(found.inv_freq.size());
  const auto is_set = [&](const char* key) { return !rope[key].is_null() && rope[key] != 0; };
  const auto pair_that_turns = [&](const char* key, double usual) {
    const double turns = is_set(key) ? rope.positive(key) : usual;
    return pairs * std::log(context / (turns * 2 * std::numbers::pi)) / std::log(theta);
  };
  double low = pair_that_turns("beta_fast", 32), high = pair_that_turns("beta_slow", 1);
  if (!rope.contains("truncate") || rope.flag("truncate", false))
    low = std::floor(low), high = std::ceil(high);
  low = std::max(low, 0.0), high = std::min(high, 2 * pairs - 1);
  if (low == high) high += 0.001;
  for (double i = 0; float& frequency : found.inv_freq)
    frequency = interpolated(frequency, factor, 1 - (i++ - low) / (high - low));
  found.max_positions = stretched(context, factor);

  const auto magnitude = [&](double m) { return 1 + 0.1 * m * std::log(std::max(factor, 1.0)); };
  found.magnitude =
      is_set("mscale") && is_set("mscale_all_dim")
          ? magnitude(rope.positive("mscale")) / magnitude(rope.positive("mscale_all_dim"))
          : magnitude(1);
}

/// LongRoPE (Ding et al., 2024) lists a factor for each pair, once for short sequences and once for
/// long ones.
void scale_longrope(RopeFrequencies& found, Config& rope, double context, double stretch) {
  const auto divided = [&](const char* key) {
    const Json& factors = rope[key];
    const auto is_positive = [](const Json& x) { return x.is_number() && x > 0; };
    if (!factors.is_array() || factors.size() != found.inv_freq.size() ||
        !std::ranges::all_of(factors, is_positive))
      rope.refuse(key, fmt::format("must be {} positive numbers", found.inv_freq.size()));
    std::vector<float> all = found.inv_freq;
    for (std::size_t i = 0; i < all.size(); ++i) all[i] /= factors[i].get<float>();
    return all;
  };
  found.longest_short = static_cast<Int>(context);
  found.long_inv_freq = divided("long_factor");
  found.inv_freq = divided("short_factor");
  const double factor = rope["factor"].is_null() ? stretch : rope.positive("factor");
  if (factor > 1) found.magnitude = std::sqrt(1 + std::log(factor) / std::log(context));
}

/// Reads one object of `rope_parameters`, for `dims` of each head.
RopeFrequencies read_frequencies(Config& rope, Int dims, Int max_positions) {
  RopeFrequencies found{.inv_freq = plain_frequencies(rope.positive("rope_theta"), dims)};
  const Json type = rope["rope_type"];
  const auto context = [&] { return static_cast<double>(rope.size(context_key, max_positions)); };
  if (type == "linear") {
    const double factor = rope.positive("factor");
    for (float& frequency : found.inv_freq) frequency = static_cast<float>(frequency / factor);
    found.max_positions = stretched(static_cast<double>(max_positions), factor);
  } else if (type == "dynamic") {
    scale_dynamic(found, rope, max_positions);
  } else if (type == "llama3") {
    scale_llama3(found, rope, context());
  } else if (type == "yarn" || type == "longrope") {
    (type == "yarn" ? scale_yarn : scale_longrope)(found, rope, context(),
                                                   static_cast<double>(max_positions) / context());
    if (!rope["attention_factor"].is_null()) found.magnitude = rope.positive("attention_factor");
  } else if (type != "default") {
    rope.refuse("rope_type",
                "only default, linear, dynamic, llama3, yarn and longrope are supported");
  }
  return found;
}

/// Writes parameters as the `rope_theta` and `rope_scaling` of `transformers` 4.
void write_older_rope(Config& config, Json parameters) {
  config.set("rope_theta", parameters["rope_theta"]);
  parameters.erase("rope_theta");
  config.set("rope_scaling", parameters["rope_type"] == "default" ? Json() : parameters);
}

}  // namespace

const char* rope_key(const Config& config) {
  const char* key = config["rope_scaling"].empty() ? "rope_parameters" : "rope_scaling";
  // Objects inside it would be the parameters for each type of layer.
  if (const Json& given = config[key];
      !given.is_null() && (!given.is_object() || std::ranges::any_of(given, &Json::is_object)))
    config.refuse(key, "must be one object of parameters for all layers");
  return key;
}

void add_rope(ModelSpec& spec, Config& config, std::optional<Int> dims) {
  const char* key = rope_key(config);
  Config rope(config[key]);
  if (!dims) {
    config.require("partial_rotary_factor", 1);
    rope.require("partial_rotary_factor", 1);
  }
  rope.fill(
      {{"rope_type", rope["type"].is_null() && rope["factor"].is_null() ? "default" : rope["type"]},
       {"rope_theta", config.positive("rope_theta", 10000)}});
  if (rope["rope_type"] != "default" && rope["rope_type"] != "linear" &&
      rope["rope_type"] != "dynamic" && !config[context_key].is_null())
    rope.set(context_key, config[context_key]);  // The top level wins in `transformers`.
  const auto tables = std::make_shared<Rope>(at_place(key, [&] {
    return read_frequencies(rope, dims.value_or(spec.layers[0].attention.head_dim),
                            spec.max_positions);
  }));
  for (LayerSpec& layer : spec.layers) layer.attention.rope = tables;

  Json parameters = rope.completed();
  parameters.erase("type");
  config.set("rope_parameters", parameters);
  write_older_rope(config, parameters);
}

void add_partial_rope(ModelSpec& spec, Config& config, double usual_share) {
  const char *key = rope_key(config), *share_key = "partial_rotary_factor";
  Config rope(config[key]);
  const double share = rope.positive(share_key, config.positive(share_key, usual_share));
  const auto dims = static_cast<Int>(std::min(share, 1.0) *
                                     static_cast<double>(spec.layers[0].attention.head_dim));
  if (share > 1 || dims == 0 || dims % 2 != 0)
    rope.refuse(share_key, "must leave an even part of each head");
  config.set(key, rope.completed());
  config.set(share_key, share);
  add_rope(spec, config, dims);
}

void add_both_ropes(ModelSpec& spec, Config& config, double full_theta, double sliding_theta) {
  config.require("partial_rotary_factor", 1);
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    if (!config[key].is_null() && !config[key].is_object()) config.refuse(key, "must be an object");
  }
  Json both;
  for (const bool sliding : {false, true}) {
    const char* type = sliding ? "sliding_attention" : "full_attention";
    Json given = member(config["rope_parameters"], type);
    if (!given.is_object()) given = {{"rope_type", "default"}};
    if (!sliding && !config["rope_scaling"].is_null()) given.update(config["rope_scaling"]);
    Config rope(given);
    rope.require("partial_rotary_factor", 1);
    rope.require("truncate", true);
    rope.fill({{"rope_type", rope["type"].is_null() ? "default" : rope["type"]},
               {"rope_theta", sliding ? sliding_theta : full_theta}});
    const auto tables = std::make_shared<Rope>(at_place("rope_parameters", [&] {
      return read_frequencies(rope, spec.layers[0].attention.head_dim, spec.max_positions);
    }));
    for (LayerSpec& layer : spec.layers) {
      if (layer.attention.window.has_value() == sliding) layer.attention.rope = tables;
    }
    both[type] = rope.completed();
  }
  config.set("rope_parameters", both);
  write_older_rope(config, both["full_attention"]);
}

}  // namespace fusel::nn
