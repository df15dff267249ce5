#include <fusel/nn/models/families.h>

#include <cmath>

namespace fusel::nn {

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
  spec.embedding_scale = std::sqrt(spec.hidden_size);
  if (!config["final_logit_softcapping"].is_null())
    spec.softcap = config.positive("final_logit_softcapping");
  spec.names.attention_output_norm = "post_attention_layernorm";
  spec.names.mlp_norm = "pre_feedforward_layernorm";
  spec.names.mlp_output_norm = "post_feedforward_layernorm";
  spec.norm.offset = 1;
  for (LayerSpec& layer : spec.layers) {
    layer.attention.qk_norm = QkNorm::each_head;
    layer.attention.scale = 1 / std::sqrt(config.size("query_pre_attn_scalar", 256));
  }
  const Int pattern = config.size("sliding_window_pattern", 6);
  add_windows(spec, config, [=](Int layer) { return (layer + 1) % pattern != 0; });
  add_both_ropes(spec, config, config.positive("rope_theta", 1e6),
                 config.positive("rope_local_base_freq", 1e4));
  config.set("rope_local_base_freq", config["rope_parameters"]["sliding_attention"]["rope_theta"]);
  add_biases(spec, config, false);
  if (spec.hidden_size % spec.layers[0].attention.num_heads != 0)
    spec.unportable = "num_attention_heads must divide hidden_size";
  return spec;
}

}  // namespace fusel::nn
