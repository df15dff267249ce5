#include <fusel/nn/models/families.h>

namespace fusel::nn {

ModelSpec smollm3_spec(Config& config) {
  config.fill({{"vocab_size", 128256},
               {"hidden_size", 2048},
               {"num_hidden_layers", 36},
               {"num_attention_heads", 16},
               {"max_position_embeddings", 32768},
               {"rope_theta", 2e6},
               {"tie_word_embeddings", true}});
  config.fill_if_missing("num_key_value_heads", 4);
  config.default_tokens({{"bos", 128000}, {"eos", 128001}, {"pad", 128004}});
  ModelSpec spec = llama_like_spec(config);
  add_rope(spec, config);
  add_biases(spec, config, true);

  // Despite its name, this field has a 1 for each layer that does have RoPE.
  const char* key = "no_rope_layers";
  const Int interval = config.size("no_rope_layer_interval", 4);
  Json usual;
  for (Int i = 1; i <= std::ssize(spec.layers); ++i) usual.push_back(i % interval != 0 ? 1 : 0);
  config.fill({{key, usual}});
  for (std::size_t i = 0; i < spec.layers.size(); ++i) {
    const Json entry = config[key].is_array() && i < config[key].size() ? config[key][i] : Json();
    if (entry != 0 && entry != 1) config.refuse(key, "must have a 0 or a 1 for each layer");
    if (entry == 0) spec.layers[i].attention.rope = nullptr;
  }
  const bool slides =
      config.flag("use_sliding_window", false) && !config["sliding_window"].is_null();
  add_windows(spec, config, [&](Int i) { return slides && !spec.layers[i].attention.rope; });
  return spec;
}

}  // namespace fusel::nn
