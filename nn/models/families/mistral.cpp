#include <fusel/nn/models/families.h>

namespace fusel::nn {

ModelSpec mistral_spec(Config& config) {
  config.fill({{"intermediate_size", 14336}, {"max_position_embeddings", 131072}});
  config.fill_if_missing("num_key_value_heads", 8);
  config.fill_if_missing("sliding_window", 4096);
  ModelSpec spec = llama_like_spec(config);
  add_rope(spec, config);
  add_uniform_window(spec, config, true);
  config.default_tokens({{"bos", 1}, {"eos", 2}});
  return spec;
}

}  // namespace fusel::nn
