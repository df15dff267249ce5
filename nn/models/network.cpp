#include <fusel/autograd/checkpoint.h>
#include <fusel/nn/models/network.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/views.h>
#include <fusel/tensor/factories.h>

namespace fusel::nn {

using Int = std::int64_t;

Decoder::Network::Network(Decoder& owner, ModelSpec given, const MakeParameter& make)
    : spec(std::move(given)) {
  const auto table = [&](const std::string& name, Int rows, std::optional<Int> padding_idx = {}) {
    auto made = std::make_unique<Embedding>(
        make(name + ".weight", {rows, spec.hidden_size}, {.deviation = spec.initializer_range}),
        padding_idx);
    owner.register_module(name, *made);
    return made;
  };
  const WeightNames& names = spec.names;
  const std::string base = names.base + ".";
  tokens = table(base + names.embed_tokens, spec.vocab_size, spec.padding_idx);
  if (!names.embed_positions.empty())
    positions = table(base + names.embed_positions, spec.max_positions);
  for (const LayerSpec& layer : spec.layers) {
    const std::string name = fmt::format("{}{}.{}", base, names.layers, blocks.size());
    blocks.push_back(std::make_shared<Block>(
        spec, layer, [&](const std::string& own, const Shape& shape, Init init) {
          return make(fmt::format("{}.{}", name, own), shape, init);
        }));
    owner.register_module(name, *blocks.back());
  }
  final_norm =
      std::make_unique<Norm>(spec.final_norm, spec.hidden_size, base + names.final_norm, make);
  owner.register_module(base + names.final_norm, final_norm->module());
  if (!spec.tied) output = table(head_name, spec.vocab_size);
}

DecoderOutput Decoder::Network::operator()(const Tensor& ids, const std::vector<Segment>& segments,
                                           std::span<KvCache> caches,
                                           const std::vector<Int>& layers) const {
  Tensor x = (*tokens)(ids);
  if (spec.embedding_scale != 1) x = x * spec.embedding_scale;
  if (positions) {
    x = x + (segments.empty()
                 ? narrow(positions->weight, 0, 0, ids.size(1))
                 : (*positions)(from_vector(positions_of(segments), ids.shape()).to(ids.device())));
  }
  const auto pass = std::make_shared<Pass>(Pass{.fused = options.fused});
  for (const Segment& segment : segments) pass->documents.push_back(segment.count);
  for (const LayerSpec& layer : spec.layers) {
    if (const Rope* rope = layer.attention.rope.get();
        rope != nullptr && !pass->rope.contains(rope))
      pass->rope[rope] = rope->tables(ids, segments);
  }
  std::vector<Tensor> states(layers.size());
  for (Int i = 0; i < std::ssize(blocks); ++i) {
    KvCache* cache = caches.empty() ? nullptr : &caches[i];
    const auto run = [block = blocks[i], pass, cache](const std::vector<Tensor>& in) {
      return (*block)(in[0], *pass, cache);
    };
    x = options.recompute && cache == nullptr ? checkpoint(run, {x}) : run({x});
    for (std::size_t j = 0; j < layers.size(); ++j) {
      if (layers[j] == i) states[j] = x;
    }
  }
  const Head head{.hidden = (*final_norm)(x),
                  .weight = (output ? output : tokens)->weight,
                  .scale = spec.logit_scale,
                  .softcap = spec.softcap};
  return {head, states};
}

}  // namespace fusel::nn
