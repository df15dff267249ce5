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

void add_biases(ModelSpec& spec, Config& config, bool reads_mlp_bias) {
  for (auto& [norm, attention, mlp] : spec.layers) {
    attention.qkv_bias = attention.output_bias = config.flag("attention_bias", false);
    mlp.bias = reads_mlp_bias && config.flag("mlp_bias", false);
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

void add_windows(ModelSpec& spec, Config& config, const std::function<bool(Int)>& slides) {
  Json usual;
  for (Int i = 0; i < std::ssize(spec.layers); ++i)
    usual.push_back(slides(i) ? "sliding_attention" : "full_attention");
  config.fill({{"layer_types", usual}});
  for (std::size_t i = 0; const Json& type : Json(config["layer_types"])) {
    if (type == "sliding_attention" && i < spec.layers.size()) {
      if (config["sliding_window"].is_null() || config["use_sliding_window"] == false)
        config.refuse("layer_types", "the config has no sliding window");
      spec.layers[i].attention.window = config.size("sliding_window", 1);
    } else if (type != "full_attention") {
      config.refuse("layer_types", "must say full_attention or sliding_attention for each layer");
    }
    ++i;
  }
}

ModelSpec llama_spec(Config& config) {
  ModelSpec spec = llama_like_spec(config);
  spec.architecture = "LlamaForCausalLM";
  spec.tokenizer_class = "LlamaTokenizer";
  add_rope(spec, config);
  add_uniform_window(spec, config, false);
  add_biases(spec, config, true);
  if (spec.hidden_size % spec.layers[0].attention.num_heads != 0)
    spec.unportable = "num_attention_heads must divide hidden_size";
  config.default_tokens({{"bos", 1}, {"eos", 2}});
  return spec;
}

}  // namespace fusel::nn
