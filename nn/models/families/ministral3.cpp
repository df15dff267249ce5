#include <fusel/nn/models/families.h>

namespace fusel::nn {

/// A Mistral whose queries grow past the context that it was first trained on, as Llama 4's do.
ModelSpec ministral3_spec(Config& config) {
  config.fill({{"vocab_size", 131072},
               {"num_hidden_layers", 34},
               {"head_dim", 128},
               {"max_position_embeddings", 262144},
               {"rms_norm_eps", 1e-5},
               {"rope_parameters",
                {{"rope_type", "yarn"},
                 {"rope_theta", 1e6},
                 {"factor", 16.0},
                 {"original_max_position_embeddings", 16384},
                 {"mscale", 1.0},
                 {"mscale_all_dim", 1.0},
                 {"llama_4_scaling_beta", 0.1}}}});
  config.fill_if_missing("sliding_window", nullptr);
  config.default_tokens({{"pad", 11}});
  ModelSpec spec = mistral_spec(config);
  Config rope(config["rope_parameters"]);
  const char* key = "llama_4_scaling_beta";
  for (LayerSpec& layer : spec.layers) {
    layer.attention.query_growth = rope[key] == 0 ? 0 : rope.positive(key);
    layer.attention.context = rope.size("original_max_position_embeddings", spec.max_positions);
  }
  return spec;
}

}  // namespace fusel::nn
