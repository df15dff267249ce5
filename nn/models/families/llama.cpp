#include <fusel/nn/models/families.h>

namespace fusel::nn {

ModelSpec llama_spec(Config& config) {
  ModelSpec spec = llama_like_spec(config);
  add_rope(spec, config);
  add_uniform_window(spec, config, false);
  add_biases(spec, config, true);
  if (spec.hidden_size % spec.layers[0].attention.num_heads != 0)
    spec.unportable = "num_attention_heads must divide hidden_size";
  config.default_tokens({{"bos", 1}, {"eos", 2}});
  return spec;
}

}  // namespace fusel::nn
