#include <fusel/nn/models/families.h>

namespace fusel::nn {

ModelSpec olmo_like_spec(Config& config) {
  config.fill({{"vocab_size", 50304}, {"rms_norm_eps", 1e-5}});
  config.default_tokens({{"pad", 1}, {"eos", 50279}});
  ModelSpec spec = llama_like_spec(config);
  spec.names.attention_norm = spec.names.mlp_norm = "";
  spec.names.attention_output_norm = "post_attention_layernorm";
  spec.names.mlp_output_norm = "post_feedforward_layernorm";
  add_biases(spec, config, false);
  for (LayerSpec& layer : spec.layers) layer.attention.qk_norm = QkNorm::all_heads;
  return spec;
}

ModelSpec olmo2_spec(Config& config) {
  ModelSpec spec = olmo_like_spec(config);
  add_rope(spec, config);
  add_uniform_window(spec, config, false);
  return spec;
}

}  // namespace fusel::nn
