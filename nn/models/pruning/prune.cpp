// Chooses what stays, and cuts each weight along the axes that its layer has declared.

#include <fusel/autograd/grad_mode.h>
#include <fusel/nn/models/pruning/stages.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/indexing.h>
#include <fusel/ops/reduce.h>
#include <fusel/ops/views.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/tensor/factories.h>

#include <cmath>

namespace fusel::nn {
namespace {

using Ids = std::vector<Int>;

/// Each batch is one row of whole sequences, so there is no padding to leave out.
std::vector<TokenBatch> batches_of(const std::vector<Ids>& sequences, Device device) {
  const Int enough = device.is_cuda() ? 8192 : 2048;
  std::vector<TokenBatch> batches;
  for (auto next = sequences.begin(); next != sequences.end();) {
    Ids ids, lengths;
    for (; next != sequences.end() && std::ssize(ids) < enough; ++next) {
      ids.insert(ids.end(), next->begin(), next->end());
      lengths.push_back(std::ssize(*next));
    }
    batches.push_back(TokenBatch::of_rows(unsqueeze(from_vector(ids), 0).to(device), lengths));
  }
  return batches;
}

/// The places of the `count` highest scores, in rising order.
Ids best(const Tensor& scores, Int count) {
  Ids places = topk(scores.to(Device::cpu()), count).indices.to_vector<Int>();
  std::ranges::sort(places);
  return places;
}

/// The entries of these blocks, of `size` entries each.
Ids entries_of(const Ids& blocks, Int size) {
  Ids entries;
  for (const Int block : blocks) {
    for (Int i = 0; i < size; ++i) entries.push_back(block * size + i);
  }
  return entries;
}

/// Query heads compete within their group, and groups by all of their heads.
std::pair<Ids, Ids> best_heads(const Tensor& units, const AttentionSpec& from,
                               const AttentionSpec& to) {
  const Tensor scores = sum(view(units, {from.num_kv_heads, -1, from.head_dim}), 2);
  const Ids groups = best(sum(scores, 1), to.num_kv_heads);
  Ids heads;
  for (const Int group : groups) {
    for (const Int head : best(select(scores, 0, group), to.num_heads / to.num_kv_heads))
      heads.push_back(group * scores.size(1) + head);
  }
  return {heads, groups};
}

struct Pruner {
  /// The entries of an axis that stay, among all that it had.
  struct Cut {
    Ids kept;
    Int all;
  };

  Pruner(const Decoder& decoder, const std::vector<Ids>& sequences, const PrunedSize& size)
      : original(decoder.network()), whole(original.spec), spec(pruned_spec(whole, size)) {
    if (sequences.empty()) fail("prune: there are no sequences");
    original.require_fit(sequences, "prune: sequence");
    batches = batches_of(sequences, original.tokens.device());
    for (TokenBatch& batch : batches) original.add_positions(batch);
    const Importance importance = measure(original, batches);
    kept.layers = cheapest_layers(whole, std::ssize(spec.layers),
                                  [&](Int, Int layer) { return -importance.layers[layer]; });
    spec = pruned_spec(whole, size, kept.layers);
    choose_units(importance);
    weights = weights_of_layers(decoder.state_dict(), whole.names.layers, kept.layers);
    energy = weights_of_layers(importance.energy, whole.names.layers, kept.layers);
  }

  void choose_units(const Importance& importance) {
    kept.channels = best(importance.channels, spec.hidden_size);
    channels = {kept.channels, whole.hidden_size};
    for (const Int layer : kept.layers) {
      const LayerSpec &from = whole.layers[layer], &to = spec.layers[cuts.size()];
      const auto& [of_mixer, of_neurons] = importance.units[layer];
      const auto [heads, groups] = from.delta_net
                                       ? std::pair<Ids, Ids>{}
                                       : best_heads(of_mixer, from.attention, to.attention);
      const Int size = from.attention.head_dim;
      kept.heads.push_back(heads);
      kept.neurons.push_back(best(of_neurons, to.mlp.intermediate_size));
      cuts.push_back(
          {{Axis::neurons, {kept.neurons.back(), from.mlp.intermediate_size}},
           {Axis::queries, {entries_of(heads, size), from.attention.num_heads * size}},
           {Axis::keys, {entries_of(groups, size), from.attention.num_kv_heads * size}}});
    }
  }

  Tensor cut(Tensor x, const WeightInfo& info) const {
    for (int dim = 0; dim < x.dim(); ++dim) {
      if (x.size(dim) == info.shape()[dim]) continue;
      Ids entries;
      for (Int first = 0; const Dim& part : info.dims[dim]) {
        const Cut& own =
            part.axis == Axis::channels ? channels : cuts.at(info.layer.value_or(0)).at(part.axis);
        for (const Int entry : own.kept) entries.push_back(first + entry);
        first += own.all;
      }
      x = index_select(x, dim, from_vector(entries).to(x.device()));
    }
    return x;
  }

  /// The factor by which a weight keeps its effect in a narrower model.
  double factor_of(const WeightInfo& info) const {
    // Gemma scales its embeddings by the width. A tied head must not feel the correction.
    const double rescale = whole.embedding_scale / spec.embedding_scale;
    if (info.name == whole.names.base + "." + whole.names.embed_tokens + ".weight") return rescale;
    const auto found = energy.find(info.name);
    if (found == energy.end() || found->second.shape() == info.shape()) return 1;
    // A norm now divides by the RMS of the entries that are left.
    const auto share = (mean(cut(found->second, info)) / mean(found->second)).item<double>();
    return std::sqrt(share > 0 ? share : 1) / (whole.tied && !info.layer ? rescale : 1);
  }

  Pruned build(Device device) {
    auto model = std::make_unique<Decoder>(spec, [&](const WeightInfo& info) {
      const Tensor& old = weights.at(info.name);
      Tensor x = cut(old, info);
      if (const double factor = factor_of(info); factor != 1) {
        // A norm whose weight starts at 0 multiplies by 1 + weight.
        const double offset = x.dim() == 1 ? 1 - info.init.mean : 0;
        x = (x.to(compute_dtype(x.dtype())) + offset) * factor - offset;
      }
      return copy_of(x, old.dtype(), device);
    });
    Decoder::Network& pruned = model->network();
    if (original.tokenizer_was_set) {
      model->set_tokenizer(original.tokenizer);
    } else {
      pruned.tokenizer = original.tokenizer;
    }
    for (TokenBatch& batch : batches) pruned.add_positions(batch);
    if (spec.layer_weights() < whole.layer_weights()) refit(original, *model, kept, batches);
    return {std::move(model), kept};
  }

  const Decoder::Network& original;
  const ModelSpec& whole;
  ModelSpec spec;
  std::vector<TokenBatch> batches;
  KeptParts kept;
  Cut channels;
  std::vector<std::map<Axis, Cut>> cuts;  // for each layer that stays
  StateDict weights, energy;              // by their names in the pruned model
};

}  // namespace

Pruned prune(const Decoder& original, const std::vector<Ids>& sequences, const PrunedSize& size,
             std::optional<Device> device) {
  const NoGrad no_grad;
  return Pruner(original, sequences, size)
      .build(device.value_or(original.parameters()[0].device()));
}

}  // namespace fusel::nn
