#include <fusel/nn/models/spec.h>

namespace fusel::nn {

ModelSpec qwen2_spec(Config& config) {
  // Only a field that is null, and not one that is missing, means as many as there are heads.
  if (!config.contains("num_key_value_heads")) config.set("num_key_value_heads", 32);
  ModelSpec spec = llama_like_spec(
      config, {.vocab_size = 151936, .intermediate_size = 22016, .max_positions = 32768});
  spec.architecture = "Qwen2ForCausalLM";
  spec.tokenizer_class = "Qwen2Tokenizer";
  spec.forces_tokenizer_class = true;
  for (LayerSpec& layer : spec.layers) layer.attention.qkv_bias = true;
  return spec;
}

}  // namespace fusel::nn
