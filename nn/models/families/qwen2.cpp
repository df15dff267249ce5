#include <fusel/nn/models/families.h>

namespace fusel::nn {

ModelSpec qwen_like_spec(Config& config) {
  config.fill(
      {{"vocab_size", 151936}, {"intermediate_size", 22016}, {"max_position_embeddings", 32768}});
  config.fill_if_missing("num_key_value_heads", 32);
  ModelSpec spec = llama_like_spec(config);
  add_rope(spec, config);
  Int first_sliding = most_layers;
  if (config.flag("use_sliding_window", false)) {
    config.fill_if_missing("sliding_window", 4096);
    config.fill({{"max_window_layers", 28}});
    if (!config["sliding_window"].is_null())
      first_sliding = integer_in(config["max_window_layers"], "max_window_layers", 0, INT32_MAX);
  }
  add_windows(spec, config, [=](Int layer) { return layer >= first_sliding; });
  return spec;
}

ModelSpec qwen2_spec(Config& config) {
  ModelSpec spec = qwen_like_spec(config);
  spec.forces_tokenizer_class = true;
  for (LayerSpec& layer : spec.layers) layer.attention.qkv_bias = true;
  return spec;
}

}  // namespace fusel::nn
