#include <fusel/nn/models/spec.h>

namespace fusel::nn {

ModelSpec llama_like_spec(Config& config, LlamaDefaults defaults) {
  config.require("use_sliding_window", false);
  for (const Json& type : config["layer_types"]) {
    if (type != "full_attention") config.refuse("layer_types", "only full_attention is supported");
  }
  ModelSpec spec{.vocab_size = config.size("vocab_size", defaults.vocab_size),
                 .hidden_size = config.size("hidden_size", 4096),
                 .max_positions = config.size("max_position_embeddings", defaults.max_positions),
                 .final_norm{NormSpec::Kind::rms, config.positive("rms_norm_eps", 1e-6)},
                 .tied = config.flag("tie_word_embeddings", false)};
  AttentionSpec attention{.num_heads = config.size("num_attention_heads", 32)};
  attention.num_kv_heads = config.size("num_key_value_heads", attention.num_heads);
  if (attention.num_heads % attention.num_kv_heads != 0)
    config.refuse("num_key_value_heads", "must divide num_attention_heads");
  attention.head_dim = config.size("head_dim", spec.hidden_size / attention.num_heads, 4096);
  if (attention.head_dim % 2 != 0) config.refuse("head_dim", "must be even");
  attention.rope = std::make_shared<Rope>(config, attention.head_dim, spec.max_positions);
  const MlpSpec mlp{
      .intermediate_size = config.size("intermediate_size", defaults.intermediate_size),
      .activation = config.activation("hidden_act", "silu")};
  spec.layers.assign(config.size("num_hidden_layers", 32, most_layers),
                     {spec.final_norm, attention, mlp});

  if (const Json& types = config["layer_types"];
      !types.is_null() && types.size() != spec.layers.size())
    spec.unportable = "layer_types must have an entry for each of num_hidden_layers";
  if (const Json& pad = config["pad_token_id"]; !pad.is_null()) {
    if (pad.is_number_integer() && pad >= -spec.vocab_size && pad < spec.vocab_size) {
      spec.padding_idx = pad.get<std::int64_t>();
    } else {
      spec.unportable = fmt::format("pad_token_id is {}, but must be below vocab_size", brief(pad));
    }
  }
  return spec;
}

ModelSpec llama_spec(Config& config) {
  ModelSpec spec = llama_like_spec(
      config, {.vocab_size = 32000, .intermediate_size = 11008, .max_positions = 2048});
  spec.architecture = "LlamaForCausalLM";
  spec.tokenizer_class = "LlamaTokenizer";
  for (auto& [norm, attention, mlp] : spec.layers) {
    attention.qkv_bias = attention.output_bias = config.flag("attention_bias", false);
    mlp.bias = config.flag("mlp_bias", false);
  }
  if (spec.hidden_size % spec.layers[0].attention.num_heads != 0)
    spec.unportable = "num_attention_heads must divide hidden_size";
  config.default_token("bos_token_id", 1, spec.vocab_size);
  config.default_token("eos_token_id", 2, spec.vocab_size);
  return spec;
}

}  // namespace fusel::nn
