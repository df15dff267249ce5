#include <fusel/autograd/checkpoint.h>
#include <fusel/nn/models/network.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/indexing.h>
#include <fusel/ops/views.h>
#include <fusel/tensor/factories.h>

namespace fusel::nn {

TokenBatch TokenBatch::of_rows(const Tensor& ids, const std::vector<Int>& documents) {
  const Int time = ids.size(1);
  if (documents.empty()) {
    return {ids, arange(time, DType::i64, ids.device()),
            full({1}, static_cast<double>(time), DType::i64, ids.device()), time};
  }
  std::vector<Int> positions, seq_lens;
  for (const Int length : documents) {
    for (Int i = 0; i < length; ++i) positions.push_back(i);
    seq_lens.insert(seq_lens.end(), length, length);
  }
  return {ids, from_vector(positions, ids.shape()).to(ids.device()),
          from_vector(seq_lens, ids.shape()).to(ids.device()), std::ranges::max(documents),
          documents};
}

Decoder::Network::Network(ModelSpec given, const MakeParameter& make) : spec(std::move(given)) {
  const Loader loader{spec, make};
  const auto table = [&](const std::string& name, Int rows) {
    return loader.parameter(name + ".weight", {{Dim{rows}}, {loader.hidden()}},
                            {.deviation = spec.initializer_range});
  };
  const WeightNames& names = spec.names;
  const std::string base = names.base + ".";
  tokens = table(base + names.embed_tokens, spec.vocab_size);
  if (!names.embed_positions.empty())
    positions = table(base + names.embed_positions, spec.max_positions);
  for (Int i = 0; i < std::ssize(spec.layers); ++i)
    layers.push_back(
        std::make_shared<Layer>(Loader{spec, make, names.layer_prefix(i), i}, spec.layers[i]));
  final_norm = std::make_unique<Norm>(loader, base + names.final_norm, loader.hidden(), spec.norm);
  output = spec.tied ? tokens : table(head_name, spec.vocab_size);
}

void Decoder::Network::require_fit(const std::vector<std::vector<Int>>& sequences, const char* what,
                                   std::uint64_t first) const {
  for (std::uint64_t number = first; const std::vector<Int>& ids : sequences) {
    if (ids.empty() || std::ssize(ids) > spec.max_positions)
      fail("{} {} has {} tokens, but must have 1 to {}", what, number, ids.size(),
           spec.max_positions);
    for (const Int id : ids) {
      if (id < 0 || id >= spec.vocab_size)
        fail("{} {} has token {}, outside the vocabulary of {}", what, number, id, spec.vocab_size);
    }
    ++number;
  }
}

Tensor Decoder::Network::embed(const TokenBatch& batch) const {
  Tensor x = embedding(tokens, batch.ids, spec.padding_idx);
  if (spec.embedding_scale != 1) x = x * spec.embedding_scale;
  return positions.defined() ? x + embedding(positions, batch.positions) : x;
}

void Decoder::Network::add_positions(TokenBatch& batch) const {
  for (const LayerSpec& layer : spec.layers) {
    const Rope* rope = layer.attention.rope.get();
    if (rope != nullptr && !batch.rope.contains(rope))
      batch.rope[rope] = rope->tables(batch.positions, batch.seq_lens, batch.max_len);
  }
  if (std::ranges::none_of(spec.layers, [](const LayerSpec& x) { return x.delta_net.has_value(); }))
    return;
  batch.timeline = {
      expand(batch.positions, batch.ids.shape()).contiguous(), batch.documents, {}, batch.places};
  if (batch.documents.empty()) return;
  std::vector<Int> starts{0};
  for (const Int length : batch.documents) starts.push_back(starts.back() + length);
  batch.timeline.starts = from_vector(starts).to(batch.ids.device());
}

DecoderOutput Decoder::Network::operator()(TokenBatch batch, std::span<const LayerState> states,
                                           const std::vector<Int>& wanted) const {
  Tensor x = embed(batch);
  add_positions(batch);
  const auto shared = std::make_shared<const TokenBatch>(std::move(batch));
  std::vector<Tensor> outputs(wanted.size());
  for (Int i = 0; i < std::ssize(layers); ++i) {
    const LayerState* state = states.empty() ? nullptr : &states[i];
    const auto run = [layer = layers[i], shared, state](const std::vector<Tensor>& in) {
      return (*layer)(in[0], *shared, state);
    };
    x = options.recompute && state == nullptr ? checkpoint(run, {x}) : run({x});
    for (std::size_t j = 0; j < wanted.size(); ++j) {
      if (wanted[j] == i) outputs[j] = x;
    }
  }
  const Head head{.hidden = (*final_norm)(x),
                  .weight = output,
                  .scale = spec.logit_scale,
                  .softcap = spec.softcap};
  return {head, outputs};
}

}  // namespace fusel::nn
