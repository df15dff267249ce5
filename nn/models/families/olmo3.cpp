#include <fusel/nn/models/families.h>

namespace fusel::nn {

/// OLMo 2, with a window in three layers of four. `transformers` does not give those `rope_theta`.
ModelSpec olmo3_spec(Config& config) {
  config.fill_if_missing("sliding_window", 4096);
  ModelSpec spec = olmo_like_spec(config);
  add_windows(spec, config, [](Int layer) { return layer % 4 != 3; });
  add_both_ropes(spec, config, config.positive("rope_theta", 5e5), 5e5);
  return spec;
}

}  // namespace fusel::nn
