#include <fusel/nn/models/families.h>

namespace fusel::nn {

ModelSpec mistral_spec(Config& config) {
  config.fill({{"intermediate_size", 14336}, {"max_position_embeddings", 131072}});
  config.fill_if_missing("num_key_value_heads", 8);
  config.fill_if_missing("sliding_window", 4096);
  ModelSpec spec = llama_like_spec(config);
  spec.architecture = "MistralForCausalLM";
  spec.tokenizer_class = "LlamaTokenizer";
  add_rope(spec, config);
  add_uniform_window(spec, config, true);
  config.default_token("bos_token_id", 1, spec.vocab_size);
  config.default_token("eos_token_id", 2, spec.vocab_size);
  return spec;
}

}  // namespace fusel::nn
