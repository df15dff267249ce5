#include <fusel/nn/models/families.h>

namespace fusel::nn {

/// A Mistral whose layers may differ in their windows.
ModelSpec ministral_spec(Config& config) {
  const Json layer_types = config["layer_types"];
  config.erase("layer_types");
  ModelSpec spec = mistral_spec(config);
  if (!layer_types.is_null() && layer_types.size() != spec.layers.size())
    fail("layer_types must have an entry for each of num_hidden_layers");
  config.set("layer_types", layer_types);
  for (LayerSpec& layer : spec.layers) layer.attention.window.reset();
  add_windows(spec, config, [&](Int) { return !config["sliding_window"].is_null(); });
  return spec;
}

}  // namespace fusel::nn
