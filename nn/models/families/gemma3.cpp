#include <fusel/io/detail/file.h>
#include <fusel/nn/models/families.h>

#include <cmath>

namespace fusel::nn {
namespace {

/// The sliding layers have a RoPE of their own. `rope_scaling` is for the others.
void add_both_ropes(ModelSpec& spec, Config& config) {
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
               {"rope_theta", sliding ? config.positive("rope_local_base_freq", 1e4)
                                      : config.positive("rope_theta", 1e6)}});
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
  config.set("rope_local_base_freq", both["sliding_attention"]["rope_theta"]);
}

}  // namespace

ModelSpec gemma3_spec(Config& config) {
  config.fill({{"vocab_size", 262208},
               {"hidden_size", 2304},
               {"intermediate_size", 9216},
               {"num_hidden_layers", 26},
               {"num_attention_heads", 8},
               {"num_key_value_heads", 4},
               {"head_dim", 256},
               {"max_position_embeddings", 131072},
               {"sliding_window", 4096},
               {"hidden_activation", "gelu_pytorch_tanh"},
               {"tie_word_embeddings", true}});
  config.default_tokens({{"pad", 0}, {"eos", 1}, {"bos", 2}});
  config.require("use_bidirectional_attention", false);
  config.require("attn_logit_softcapping", nullptr);
  ModelSpec spec = llama_like_spec(config, "hidden_activation");
  spec.architecture = "Gemma3ForCausalLM";
  spec.tokenizer_class = "GemmaTokenizer";
  spec.embedding_scale = std::sqrt(spec.hidden_size);
  if (!config["final_logit_softcapping"].is_null())
    spec.softcap = config.positive("final_logit_softcapping");
  spec.names.attention_output_norm = "post_attention_layernorm";
  spec.names.mlp_norm = "pre_feedforward_layernorm";
  spec.names.mlp_output_norm = "post_feedforward_layernorm";
  spec.final_norm.kind = NormSpec::Kind::rms_plus_one;
  for (auto& [norm, attention, mlp] : spec.layers) {
    norm = spec.final_norm;
    attention.qk_norm = QkNorm::each_head;
    attention.scale = 1 / std::sqrt(config.size("query_pre_attn_scalar", 256));
  }
  const Int pattern = config.size("sliding_window_pattern", 6);
  add_windows(spec, config, [=](Int layer) { return (layer + 1) % pattern != 0; });
  add_both_ropes(spec, config);
  add_biases(spec, config, false);
  if (spec.hidden_size % spec.layers[0].attention.num_heads != 0)
    spec.unportable = "num_attention_heads must divide hidden_size";
  return spec;
}

}  // namespace fusel::nn
