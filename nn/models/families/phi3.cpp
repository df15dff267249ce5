#include <fusel/nn/models/families.h>

namespace fusel::nn {

ModelSpec phi3_spec(Config& config) {
  config.fill({{"vocab_size", 32064},
               {"hidden_size", 3072},
               {"intermediate_size", 8192},
               {"max_position_embeddings", 4096},
               {"original_max_position_embeddings", 4096},
               {"rms_norm_eps", 1e-5}});
  config.default_tokens({{"bos", 1}, {"eos", 32000}, {"pad", 32000}});
  ModelSpec spec = llama_like_spec(config);
  spec.names.qkv = {"self_attn.qkv_proj"};
  spec.names.gate_up = {"mlp.gate_up_proj"};
  add_uniform_window(spec, config, true);

  const char* key = rope_key(config);
  Config rope(config[key]);
  // The first Phi-3 models have these two names for LongRoPE.
  const Json type = rope[rope["rope_type"].is_null() ? "type" : "rope_type"];
  if (type == "su" || type == "yarn") rope.set("rope_type", "longrope");
  config.set(key, rope.completed());
  add_partial_rope(spec, config, 1);

  // `transformers` 4 takes these three fields and no other. The rest stand at the top level too.
  if (Json older = config["rope_scaling"]; !older.is_null()) {
    older["type"] = older["rope_type"];
    for (const char* other :
         {"rope_type", "original_max_position_embeddings", "partial_rotary_factor"})
      older.erase(other);
    config.set("rope_scaling", older);
    if (const AttentionSpec& a = spec.layers[0].attention;
        spec.hidden_size / a.num_heads != a.head_dim)
      spec.unportable = "with LongRoPE, head_dim must be hidden_size / num_attention_heads";
  }
  return spec;
}

}  // namespace fusel::nn
