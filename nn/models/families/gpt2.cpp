#include <fusel/nn/models/families.h>

namespace fusel::nn {

ModelSpec gpt2_spec(Config& config) {
  config.require("scale_attn_by_inverse_layer_idx", false);
  config.require("add_cross_attention", false);
  // `transformers` takes Llama's names for these too, and prefers them.
  for (const auto& [own, other] : {std::pair{"n_positions", "max_position_embeddings"},
                                   {"n_layer", "num_hidden_layers"},
                                   {"n_embd", "hidden_size"},
                                   {"n_head", "num_attention_heads"}}) {
    if (!config[other].is_null()) config.set(own, config.size(other, 1));
  }
  const Int hidden_size = config.size("n_embd", 768), heads = config.size("n_head", 12);
  if (hidden_size % heads != 0) config.refuse("n_head", "must divide n_embd");
  const LayerSpec layer{
      .attention{
          .num_heads = heads,
          .num_kv_heads = heads,
          .head_dim = hidden_size / heads,
          .scale = config.flag("scale_attn_weights", true) ? std::nullopt : std::optional(1.0),
          .qkv_bias = true,
          .output_bias = true},
      .mlp{.intermediate_size = config.size("n_inner", 4 * hidden_size),
           .activation = config.activation("activation_function", "gelu_new"),
           .gated = false,
           .bias = true}};
  ModelSpec spec{.vocab_size = config.size("vocab_size", 50257),
                 .hidden_size = hidden_size,
                 .max_positions = config.size("n_positions", 1024),
                 .layers = std::vector(config.size("n_layer", 12, most_layers), layer),
                 .norm{.eps = config.positive("layer_norm_epsilon", 1e-5), .centers = true},
                 .tied = config.flag("tie_word_embeddings", true),
                 .names{.base = "transformer",
                        .embed_tokens = "wte",
                        .layers = "h",
                        .final_norm = "ln_f",
                        .embed_positions = "wpe",
                        .attention_norm = "ln_1",
                        .mlp_norm = "ln_2",
                        .qkv = {"attn.c_attn"},
                        .gate_up = {"mlp.c_fc"},
                        .output = "attn.c_proj",
                        .down = "mlp.c_proj",
                        .transposed = true}};
  config.set("n_ctx", spec.max_positions);  // llama.cpp and mlx-lm read this older name.
  config.default_tokens({{"bos", 50256}, {"eos", 50256}});
  return spec;
}

}  // namespace fusel::nn
