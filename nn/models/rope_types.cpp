// From a config's fields to the frequencies of RoPE, as `transformers` computes them.

#include <fusel/io/detail/file.h>
#include <fusel/nn/models/rope.h>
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

}  // namespace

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

const char* rope_key(const Config& config) {
  const char* key = config["rope_scaling"].empty() ? "rope_parameters" : "rope_scaling";
  // Objects inside it would be the parameters for each type of layer.
  if (const Json& given = config[key];
      !given.is_null() && (!given.is_object() || std::ranges::any_of(given, &Json::is_object)))
    config.refuse(key, "must be one object of parameters for all layers");
  return key;
}

RopeFrequencies read_rope(Config& config, Int dims, Int max_positions) {
  const char* key = rope_key(config);
  Config rope(config[key]);
  rope.fill(
      {{"rope_type", rope["type"].is_null() && rope["factor"].is_null() ? "default" : rope["type"]},
       {"rope_theta", config.positive("rope_theta", 10000)}});
  if (rope["rope_type"] != "default" && rope["rope_type"] != "linear" &&
      rope["rope_type"] != "dynamic" && !config[context_key].is_null())
    rope.set(context_key, config[context_key]);  // The top level wins in `transformers`.
  RopeFrequencies found =
      at_place(key, [&] { return read_frequencies(rope, dims, max_positions); });

  Json parameters = rope.completed();
  parameters.erase("type");
  config.set("rope_parameters", parameters);
  write_older_rope(config, parameters);
  return found;
}

void write_older_rope(Config& config, Json parameters) {
  config.set("rope_theta", parameters["rope_theta"]);
  parameters.erase("rope_theta");
  config.set("rope_scaling", parameters["rope_type"] == "default" ? Json() : parameters);
}

}  // namespace fusel::nn
