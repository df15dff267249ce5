// The shape of a pruned model, which is known before any weight is read.

#include <fusel/nn/models/spec.h>
#include <fusel/nn/pruning.h>

#include <cmath>

namespace fusel::nn {
namespace {

Int at_most(std::optional<Int> asked, Int all, const char* what) {
  if (asked && (*asked < 1 || *asked > all))
    fail("cannot keep {} {}, as the model has {}", *asked, what, all);
  return asked.value_or(all);
}

/// As many groups of query heads stay as can have the same number each.
Int kv_heads_for(Int heads, const AttentionSpec& whole) {
  const Int group = whole.num_heads / whole.num_kv_heads;
  Int groups = whole.num_kv_heads;
  while (heads % groups != 0) --groups;
  if (heads / groups > group) {
    fail("cannot keep {} heads, as they would not be the same number from some of {} groups of {}",
         heads, whole.num_kv_heads, group);
  }
  return groups;
}

/// Depth and the feed-forwards share the cut evenly, since each loses less to a small cut than to a
/// large one. `spec` has the other sizes already.
std::pair<Int, Int> layers_and_ffn(const ModelSpec& whole, const ModelSpec& spec,
                                   const PrunedSize& o, double share) {
  if (!(share > 0 && share <= 1)) fail("the size must be above 0 and at most 1, but is {}", share);
  if (o.layers && o.ffn) fail("a size leaves nothing to choose if both layers and ffn are given");
  const auto depth = static_cast<double>(whole.layers.size()),
             all = static_cast<double>(whole.layers[0].mlp.intermediate_size),
             of_neuron = static_cast<double>((spec.layers[0].mlp.gated ? 3 : 2) * spec.hidden_size),
             of_mixer = spec.layer_weights() / depth - all * of_neuron,
             wanted = share * whole.layer_weights();
  const auto ffn_at = [&](double layers) { return (wanted / layers - of_mixer) / of_neuron; };

  double layers = o.layers ? static_cast<double>(*o.layers) : std::ceil(depth * std::sqrt(share));
  double ffn = static_cast<double>(o.ffn.value_or(0));
  if (o.ffn) {
    layers = std::clamp(std::round(wanted / (of_mixer + ffn * of_neuron)), 1.0, depth);
  } else {
    while (!o.layers && layers < depth && ffn_at(layers) > all) ++layers;
    while (!o.layers && layers > 1 && ffn_at(layers) < all / 4) --layers;
    const double tile = all >= 512 ? 64 : 8;  // GEMMs are fastest on multiples of 64.
    ffn = ffn_at(layers) > all - 1
              ? all
              : std::min(all, std::max(tile, std::round(ffn_at(layers) / tile) * tile));
  }
  if (const double found = layers * (of_mixer + ffn * of_neuron);
      std::abs(found / wanted - 1) > 0.2) {
    fail("cannot keep {} of the layers' weights: the nearest is {:.3g}, in {} layers of {} neurons",
         share, found / whole.layer_weights(), layers, ffn);
  }
  return {static_cast<Int>(layers), static_cast<Int>(ffn)};
}

/// GPT-2 has names of its own.
void set(Json& config, std::initializer_list<const char*> keys, Int value) {
  for (const char* key : keys) {
    if (config.contains(key)) config[key] = value;
  }
}

ModelSpec with_heads_and_width(const ModelSpec& whole, const PrunedSize& o) {
  const AttentionSpec& attention = whole.layers[0].attention;
  const Int heads = at_most(o.heads, attention.num_heads, "heads"),
            width = at_most(o.width, whole.hidden_size, "channels of width");
  if (attention.gated && heads < attention.num_heads)
    fail("cannot keep {} heads: this family is pruned only by layers, neurons and width", heads);
  if (!whole.complete.contains("head_dim") && width != heads * attention.head_dim) {
    fail("cannot keep {} heads at a width of {}: in this family the width must be {} for each head",
         heads, width, attention.head_dim);
  }
  Json config = whole.complete;
  set(config, {"hidden_size", "n_embd"}, width);
  set(config, {"num_attention_heads", "n_head"}, heads);
  set(config, {"num_key_value_heads"}, kv_heads_for(heads, attention));
  ModelSpec spec = read_spec(config.dump());
  if (!spec.unportable.empty()) {
    fail("transformers would refuse {} heads at a width of {}: {}", heads, width, spec.unportable);
  }
  return spec;
}

}  // namespace

ModelSpec pruned_spec(const ModelSpec& whole, const PrunedSize& o, std::vector<Int> layers) {
  whole.require_trainable();
  std::pair sizes{at_most(o.layers, std::ssize(whole.layers), "layers"),
                  at_most(o.ffn, whole.layers[0].mlp.intermediate_size, "ffn neurons")};
  const ModelSpec spec = with_heads_and_width(whole, o);
  if (o.size) sizes = layers_and_ffn(whole, spec, o, *o.size);
  if (layers.empty()) layers = spread_layers(whole, sizes.first);
  Json config = config_with_layers(spec, layers);
  set(config, {"intermediate_size", "n_inner"}, sizes.second);
  ModelSpec pruned = read_spec(config.dump());
  if (!pruned.unportable.empty())
    fail("transformers would refuse {} layers: {}", layers.size(), pruned.unportable);
  return pruned;
}

}  // namespace fusel::nn
