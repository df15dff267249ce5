#include <fusel/nn/models/families.h>

#include <algorithm>

namespace fusel::nn {

/// Most layers have a Gated DeltaNet in the place of attention. RoPE has three axes for images,
/// which for text are all the same.
ModelSpec qwen3_5_spec(Config& config) {
  config.fill({{"vocab_size", 248320},
               {"intermediate_size", 12288},
               {"num_attention_heads", 16},
               {"num_key_value_heads", 4},
               {"head_dim", 256},
               {"max_position_embeddings", 32768}});
  config.require("hidden_act", "silu");
  config.require("linear_conv_kernel_dim", conv_taps);
  ModelSpec spec = llama_like_spec(config);
  spec.norm.offset = 1;
  add_partial_rope(spec, config, 0.25);
  add_biases(spec, config, false);

  const DeltaHeads heads{config.size("linear_num_key_heads", 16, 4096),
                         config.size("linear_key_head_dim", 128, 4096),
                         config.size("linear_num_value_heads", 32, 4096),
                         config.size("linear_value_head_dim", 128, 4096)};
  if (heads.value_heads % heads.key_heads != 0)
    config.refuse("linear_num_key_heads", "must divide linear_num_value_heads");
  const Int interval = config.size("full_attention_interval", 4);
  const std::vector<bool> linear = layers_of_type(spec, config, "linear_attention",
                                                  [=](Int i) { return (i + 1) % interval != 0; });
  for (std::size_t i = 0; LayerSpec & layer : spec.layers) {
    layer.attention.qk_norm = QkNorm::each_head;
    layer.attention.gated = true;
    if (linear[i++]) layer.delta_net = heads;
  }
  if (std::ranges::count(linear, false) == 0)
    spec.unportable = "it cannot generate without a layer of full_attention";
  return spec;
}

ModelSpec qwen3_5_moe_spec(Config& config) {
  config.fill({{"hidden_size", 2048},
               {"num_hidden_layers", 40},
               {"num_key_value_heads", 2},
               {"num_experts", 256},
               {"moe_intermediate_size", 512}});
  ModelSpec spec = qwen3_5_spec(config);
  for (LayerSpec& layer : spec.layers)
    add_experts(layer, config, true, config.size("shared_expert_intermediate_size", 512));
  return spec;
}

}  // namespace fusel::nn
