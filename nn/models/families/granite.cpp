#include <fusel/nn/models/families.h>

namespace fusel::nn {

ModelSpec granite_spec(Config& config) {
  ModelSpec spec = llama_like_spec(config);
  spec.embedding_scale = config.positive("embedding_multiplier", 1);
  spec.residual_scale = config.positive("residual_multiplier", 1);
  spec.logit_scale = 1 / config.positive("logits_scaling", 1);
  add_rope(spec, config);
  add_uniform_window(spec, config, false);
  add_biases(spec, config, true);
  for (LayerSpec& layer : spec.layers)
    layer.attention.scale = config.positive("attention_multiplier", 1);
  config.default_tokens({{"bos", 1}, {"eos", 2}});
  return spec;
}

}  // namespace fusel::nn
