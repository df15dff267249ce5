// What the families share.

#include <fusel/nn/models/families.h>

namespace fusel::nn {

ModelSpec llama_like_spec(Config& config, const char* activation_key) {
  ModelSpec spec{.vocab_size = config.size("vocab_size", 32000),
                 .hidden_size = config.size("hidden_size", 4096),
                 .max_positions = config.size("max_position_embeddings", 2048),
                 .norm{.eps = config.positive("rms_norm_eps", 1e-6)},
                 .tied = config.flag("tie_word_embeddings", false)};
  AttentionSpec attention{.num_heads = config.size("num_attention_heads", 32)};
  attention.num_kv_heads = config.size("num_key_value_heads", attention.num_heads);
  if (attention.num_heads % attention.num_kv_heads != 0)
    config.refuse("num_key_value_heads", "must divide num_attention_heads");
  attention.head_dim = config.size("head_dim", spec.hidden_size / attention.num_heads, 4096);
  if (attention.head_dim % 2 != 0) config.refuse("head_dim", "must be even");
  const MlpSpec mlp{.intermediate_size = config.size("intermediate_size", 11008),
                    .activation = config.activation(activation_key, "silu")};
  spec.layers.assign(config.size("num_hidden_layers", 32, most_layers), {attention, mlp});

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
