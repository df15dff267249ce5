// Keeping some of a model's layers, and the fields of its config that describe them.

#include <fusel/nn/models/families.h>

#include <algorithm>
#include <cmath>

namespace fusel::nn {
namespace {

/// Whether a value of a field describes a layer rightly.
using LayerRule = std::function<bool(Int value, Int layer)>;

/// The given value if it is true of all `count` layers, or else the least from `least` that is.
std::optional<Int> true_value(const Json& given, Int least, Int count, const LayerRule& rule) {
  const auto holds = [&](Int value) {
    Int layer = 0;
    while (layer < count && rule(value, layer)) ++layer;
    return layer == count;
  };
  if (given.is_number_integer() && given >= least && holds(given)) return given.get<Int>();
  for (Int value = least; value <= count + 1; ++value) {
    if (holds(value)) return value;
  }
  return {};
}

bool ends_period(Int period, Int layer) { return (layer + 1) % period == 0; }

}  // namespace

void restate_layer_rules(ModelSpec& spec, Config& config) {
  const Int count = std::ssize(spec.layers);
  const auto attention = [&](Int layer) -> auto& { return spec.layers[layer].attention; };
  const auto restate = [&](const char* key, Int least, const LayerRule& rule) {
    if (!config.contains(key)) return std::optional<Int>();
    const std::optional<Int> value = true_value(config[key], least, count, rule);
    value ? config.set(key, *value) : config.erase(key);
    return value;
  };

  for (const char* key : {"_sliding_window_pattern", "sliding_window_pattern"}) {
    if (!config.contains(key)) continue;
    const auto period = restate(key, 1, [&](Int value, Int layer) {
      return ends_period(value, layer) == !attention(layer).window;
    });
    // mlx-lm would take a missing pattern for 6, and compute another model. A null stops it.
    if (!period) config.set(key, nullptr);
    spec.layer_period = period.value_or(1);
  }
  const auto period = restate("no_rope_layer_interval", 1, [&](Int value, Int layer) {
    return ends_period(value, layer) == !attention(layer).rope;
  });
  const auto interval = restate("full_attention_interval", 1, [&](Int value, Int layer) {
    return ends_period(value, layer) == !spec.layers[layer].delta_net;
  });
  spec.layer_period = interval.value_or(period.value_or(spec.layer_period));

  // This is the number of layers before the first with a window, if windows are in use at all.
  const bool slides = config["use_sliding_window"] == true && !config["sliding_window"].is_null();
  if (const char* key = "max_window_layers"; config[key].is_number() && config[key] > count)
    config.set(key, count);
  restate("max_window_layers", 0, [&](Int value, Int layer) {
    return (slides && layer >= value) == attention(layer).window.has_value();
  });
}

std::vector<Int> cheapest_layers(const ModelSpec& spec, Int count,
                                 const std::function<double(Int place, Int layer)>& price) {
  const Int all = std::ssize(spec.layers);
  if (count < 1 || count > all) fail("cannot keep {} of {} layers", count, all);
  // cost[i][j] is the least price of i layers from among the first j.
  constexpr double never = INFINITY;
  std::vector cost(count + 1, std::vector<double>(all + 1, never));
  std::ranges::fill(cost[0], 0);
  for (Int i = 0; i < count; ++i) {
    for (Int j = i; j < all; ++j) {
      const bool fits = ends_period(spec.layer_period, i) == ends_period(spec.layer_period, j);
      cost[i + 1][j + 1] = std::min(cost[i + 1][j], fits ? cost[i][j] + price(i, j) : never);
    }
  }
  std::vector<Int> layers(count);
  for (Int i = count, j = all; i > 0; --j) {
    if (cost[i][j] != cost[i][j - 1]) layers[--i] = j - 1;
  }
  return layers;
}

std::vector<Int> spread_layers(const ModelSpec& spec, Int count) {
  const Int last = std::ssize(spec.layers) - 1;
  return cheapest_layers(spec, count, [=](Int place, Int layer) {
    const Int even = place == 0 ? 0 : (2 * place * last + count - 1) / (2 * (count - 1));
    return static_cast<double>((layer - even) * (layer - even));
  });
}

StateDict weights_of_layers(const StateDict& all, const std::string& list,
                            const std::vector<Int>& layers) {
  StateDict kept;
  for (const auto& [name, x] : all) {
    const std::size_t at = ("." + name).find("." + list + ".");
    if (at == std::string::npos) kept[name] = x;
    const std::size_t number = at + list.size() + 1;
    for (std::size_t i = 0; i < layers.size() && at != std::string::npos; ++i) {
      if (const std::string old = std::to_string(layers[i]);
          name.substr(number).starts_with(old + "."))
        kept[std::string(name).replace(number, old.size(), std::to_string(i))] = x;
    }
  }
  return kept;
}

Json config_with_layers(const ModelSpec& spec, const std::vector<Int>& layers) {
  Json config = spec.complete;
  for (const char* key : {"num_hidden_layers", "n_layer"}) {
    if (config.contains(key)) config[key] = layers.size();
  }
  for (const char* key : {"layer_types", "no_rope_layers"}) {
    const Json& all = member(spec.complete, key);
    if (!all.is_array() || all.size() < spec.layers.size()) continue;
    config[key].clear();
    for (const Int layer : layers) config[key].push_back(all.at(layer));
  }
  return read_spec(config.dump()).complete;  // Reading it restates the rules.
}

}  // namespace fusel::nn
