#include <fusel/nn/models/families.h>

namespace fusel::nn {

ModelSpec qwen3_spec(Config& config) {
  config.fill({{"head_dim", 128}});
  ModelSpec spec = qwen_like_spec(config);
  add_biases(spec, config, false);
  for (LayerSpec& layer : spec.layers) layer.attention.qk_norm = QkNorm::each_head;
  return spec;
}

}  // namespace fusel::nn
