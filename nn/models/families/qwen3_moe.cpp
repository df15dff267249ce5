#include <fusel/nn/models/families.h>

#include <algorithm>

namespace fusel::nn {

void add_experts(LayerSpec& layer, Config& config, bool normalizes, Int shared_size) {
  config.require("hidden_act", "silu");
  // `transformers` 5 saves it under this name.
  if (!config["num_local_experts"].is_null())
    config.set("num_experts", config["num_local_experts"]);
  const Int count = config.size("num_experts", 128, 4096);
  layer.experts = {count, config.size("num_experts_per_tok", 8, count), normalizes, shared_size};
  layer.mlp.intermediate_size = config.size("moe_intermediate_size", 768);
}

ModelSpec qwen3_moe_spec(Config& config) {
  config.fill({{"vocab_size", 151936},
               {"hidden_size", 2048},
               {"intermediate_size", 6144},
               {"num_hidden_layers", 24},
               {"num_key_value_heads", 4},
               {"max_position_embeddings", 32768}});
  config.require("use_sliding_window", false);
  ModelSpec spec = llama_like_spec(config);
  add_rope(spec, config);
  add_uniform_window(spec, config, false);
  add_biases(spec, config, false);
  for (Int i = 0; LayerSpec & layer : spec.layers) {
    layer.attention.qk_norm = QkNorm::each_head;
    const bool dense = std::ranges::count(config["mlp_only_layers"], Json(i)) > 0;
    if (++i % config.size("decoder_sparse_step", 1) == 0 && !dense)
      add_experts(layer, config, config.flag("norm_topk_prob", false), 0);
  }
  return spec;
}

}  // namespace fusel::nn
