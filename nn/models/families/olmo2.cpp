#include <fusel/nn/models/families.h>

namespace fusel::nn {

ModelSpec olmo2_spec(Config& config) {
  config.fill({{"vocab_size", 50304}, {"rms_norm_eps", 1e-5}});
  config.default_token("pad_token_id", 1, config.size("vocab_size", 1));
  ModelSpec spec = llama_like_spec(config);
  spec.architecture = "Olmo2ForCausalLM";
  spec.tokenizer_class = "GPTNeoXTokenizer";
  spec.names.attention_norm = spec.names.mlp_norm = "";
  spec.names.attention_output_norm = "post_attention_layernorm";
  spec.names.mlp_output_norm = "post_feedforward_layernorm";
  add_rope(spec, config);
  add_uniform_window(spec, config, false);
  add_biases(spec, config, false);
  for (LayerSpec& layer : spec.layers) layer.attention.qk_norm = QkNorm::all_heads;
  config.default_token("eos_token_id", 50279, spec.vocab_size);
  return spec;
}

}  // namespace fusel::nn
