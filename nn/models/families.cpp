// What the families share.

#include <fusel/io/detail/file.h>
#include <fusel/nn/models/families.h>

namespace fusel::nn {

ModelSpec llama_like_spec(Config& config, const char* activation_key) {
  ModelSpec spec{.vocab_size = config.size("vocab_size", 32000),
                 .hidden_size = config.size("hidden_size", 4096),
                 .max_positions = config.size("max_position_embeddings", 2048),
                 .final_norm{NormSpec::Kind::rms, config.positive("rms_norm_eps", 1e-6)},
                 .tied = config.flag("tie_word_embeddings", false)};
  AttentionSpec attention{.num_heads = config.size("num_attention_heads", 32)};
  attention.num_kv_heads = config.size("num_key_value_heads", attention.num_heads);
  if (attention.num_heads % attention.num_kv_heads != 0)
    config.refuse("num_key_value_heads", "must divide num_attention_heads");
  attention.head_dim = config.size("head_dim", spec.hidden_size / attention.num_heads, 4096);
  if (attention.head_dim % 2 != 0) config.refuse("head_dim", "must be even");
  const MlpSpec mlp{.intermediate_size = config.size("intermediate_size", 11008),
                    .activation = config.activation(activation_key, "silu")};
  spec.layers.assign(config.size("num_hidden_layers", 32, most_layers),
                     {spec.final_norm, attention, mlp});

  if (const Json& types = config["layer_types"];
      !types.is_null() && types.size() != spec.layers.size())
    spec.unportable = "layer_types must have an entry for each of num_hidden_layers";
  if (const Json& pad = config["pad_token_id"]; !pad.is_null()) {
    if (pad.is_number_integer() && pad >= -spec.vocab_size && pad < spec.vocab_size) {
      spec.padding_idx = pad.get<Int>();
    } else {
      spec.unportable = fmt::format("pad_token_id is {}, but must be below vocab_size", brief(pad));
    }
  }
  return spec;
}

void add_rope(ModelSpec& spec, Config& config, std::optional<Int> dims) {
  if (!dims) {
    config.require("partial_rotary_factor", 1);
    Config(config[rope_key(config)]).require("partial_rotary_factor", 1);
  }
  const auto rope = std::make_shared<Rope>(
      read_rope(config, dims.value_or(spec.layers[0].attention.head_dim), spec.max_positions));
  for (LayerSpec& layer : spec.layers) layer.attention.rope = rope;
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

void add_biases(ModelSpec& spec, Config& config, bool reads_mlp_bias) {
  for (LayerSpec& layer : spec.layers) {
    layer.attention.qkv_bias = layer.attention.output_bias = config.flag("attention_bias", false);
    layer.mlp.bias = reads_mlp_bias && config.flag("mlp_bias", false);
  }
}

void add_uniform_window(ModelSpec& spec, Config& config, bool slides) {
  if (slides && !config["sliding_window"].is_null()) {
    config.require("layer_types", nullptr);
    for (LayerSpec& layer : spec.layers) layer.attention.window = config.size("sliding_window", 1);
  }
  config.require("use_sliding_window", false);
  for (const Json& type : config["layer_types"]) {
    if (type != "full_attention") config.refuse("layer_types", "only full_attention is supported");
  }
}

std::vector<bool> layers_of_type(const ModelSpec& spec, Config& config, const char* type,
                                 const std::function<bool(Int)>& usual) {
  Json types;
  for (Int i = 0; i < std::ssize(spec.layers); ++i)
    types.push_back(usual(i) ? type : "full_attention");
  config.fill({{"layer_types", types}});
  std::vector<bool> found(spec.layers.size());
  for (std::size_t i = 0; const Json& given : config["layer_types"]) {
    if (given == type && i < found.size()) {
      found[i] = true;
    } else if (given != "full_attention") {
      config.refuse("layer_types",
                    fmt::format("must say full_attention or {} for each layer", type));
    }
    ++i;
  }
  return found;
}

void add_windows(ModelSpec& spec, Config& config, const std::function<bool(Int)>& slides) {
  const std::vector<bool> sliding = layers_of_type(spec, config, "sliding_attention", slides);
  for (std::size_t i = 0; i < sliding.size(); ++i) {
    if (!sliding[i]) continue;
    if (config["sliding_window"].is_null() || config["use_sliding_window"] == false)
      config.refuse("layer_types", "the config has no sliding window");
    spec.layers[i].attention.window = config.size("sliding_window", 1);
  }
}

}  // namespace fusel::nn
