#include <fusel/losses/logits.h>
#include <fusel/nn/generate/runner.h>
#include <fusel/nn/kernels/sample.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/copies.h>
#include <fusel/ops/detail/attention.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/indexing.h>
#include <fusel/ops/reduce.h>

namespace fusel::nn {
namespace {

Int slot_of(const Sequence& s, Int position) {
  return s.blocks[position / cache_block] * cache_block + position % cache_block;
}

/// As in CTRL and `transformers`, each id in the history is made less likely once.
Tensor penalised(const Tensor& logits, const Tensor& history, double penalty) {
  const Tensor seen = gather(logits, 1, history);
  return scatter(logits, 1, history, where(seen < 0, seen * penalty, seen / penalty));
}

}  // namespace

Runner::Runner(const Decoder::Network& network, const GenerateOptions& options, Int blocks)
    : network_(network), options_(options), device_(network.tokens->weight.device()) {
  for (const auto& layer : network.layers) states_.push_back(layer->mixer().make_state(blocks));
}

Tensor Runner::on_device(const std::vector<Int>& values, const Shape& shape) const {
  return from_vector(values, shape).to(device_);
}

Tensor Runner::padded(std::span<const Sequence> sequences, std::vector<Int> Sequence::* list,
                      Int width) const {
  std::vector<Int> all;
  for (const Sequence& s : sequences) {
    const Int end = std::ssize(all) + width;
    all.insert(all.end(), (s.*list).begin(), (s.*list).end());
    all.resize(end, (s.*list)[0]);
  }
  return on_device(all, {std::ssize(sequences), width});
}

void Runner::prefill(std::span<const Sequence> sequences) const {
  std::vector<Int> ids, documents, seq_lens, slots;
  for (const Sequence& s : sequences) {
    for (Int t = 0; t + 1 < s.length(); ++t) {
      ids.push_back(s.tokens[t]);
      seq_lens.push_back(std::max(s.rope_length, t + 1));
      slots.push_back(slot_of(s, t));
    }
    if (s.length() > 1) documents.push_back(s.length() - 1);
  }
  if (ids.empty()) return;
  const Shape row{1, std::ssize(ids)};
  TokenBatch batch = TokenBatch::of_rows(on_device(ids, row), documents);
  batch.seq_lens = on_device(seq_lens, row);
  batch.max_len = std::ranges::max(seq_lens);
  batch.slots = on_device(slots, row);
  network_(std::move(batch), states_);
}

Tensor Runner::sample(const Tensor& logits, const Tensor& streams, const Tensor& positions) const {
  const GenerateOptions& o = options_;
  const Tensor scores = empty_like(logits), ids = empty({logits.size(0), 1}, DType::i64, device_);
  const bool cuts = o.temperature > 0 && o.top_k > 0 && o.top_k < logits.size(1);
  const Tensor kth = cuts ? packed(select(topk(logits, o.top_k).values, 1, -1)) : Tensor{};
  launch(device_, lane_grid(logits, 1),
         kernels::Sample{.logits = lanes(logits, 1),
                         .scores = lanes(scores, 1),
                         .kth = cuts ? span(kth) : kernels::Span{},
                         .streams = static_cast<const Int*>(streams.data_ptr()),
                         .positions = static_cast<const Int*>(positions.data_ptr()),
                         .out = static_cast<Int*>(ids.data_ptr()),
                         .inv_temperature = 1 / std::clamp(o.temperature, 1e-30, 1e30),
                         .top_p = o.top_p,
                         .log_min_p = std::log(o.min_p),
                         .greedy = o.temperature == 0});
  return ids;
}

std::vector<Int> Runner::decode(std::span<const Sequence> sequences, Int steps) const {
  const Int rows = std::ssize(sequences);
  std::vector<Int> last, streams, places, slots;
  Int longest = 0;
  for (const Sequence& s : sequences) {
    last.push_back(s.tokens.back());
    longest = std::max(longest, s.length());
    // The kernel adds the position, so an answer's first token has its stream's first number.
    const std::uint64_t stream = kernels::scramble(kernels::scramble(options_.seed) + s.number);
    streams.push_back(static_cast<Int>(stream + (static_cast<std::uint64_t>(s.index) << 32) -
                                       (s.prompt_length - 1)));
  }
  for (Int step = 0; step < steps; ++step) {
    for (const Sequence& s : sequences) {
      places.push_back(s.length() - 1 + step);
      slots.push_back(slot_of(s, places.back()));
    }
  }
  const Int max_len = longest + steps - 1,
            vocab = options_.vocab_size.value_or(network_.spec.vocab_size);
  const Tensor positions = on_device(places, {steps, rows, 1}), seq_lens = positions + 1,
               all_slots = on_device(slots, positions.shape()),
               all_streams = on_device(streams, {rows}),
               table =
                   padded(sequences, &Sequence::blocks, kernels::ceil_div(max_len, cache_block));
  Tensor ids = on_device(last, {rows, 1}), history;
  if (options_.repetition_penalty != 1) history = padded(sequences, &Sequence::tokens, longest);

  std::vector<Tensor> drawn;
  for (Int step = 0; step < steps; ++step) {
    Head head = network_({.ids = ids,
                          .positions = select(positions, 0, step),
                          .seq_lens = select(seq_lens, 0, step),
                          .max_len = max_len,
                          .slots = select(all_slots, 0, step),
                          .block_table = table},
                         states_)
                    .head;
    // A prompt may have ids that cannot be drawn, and a penalty needs a logit for each.
    if (!history.defined()) head.weight = narrow(head.weight, 0, 0, vocab);
    Tensor z = squeeze(logits(head), 1);
    if (history.defined())
      z = narrow(penalised(z, history, options_.repetition_penalty), 1, 0, vocab);
    drawn.push_back(sample(packed(z), all_streams, select(positions, 0, step)));
    ids = maximum(drawn.back(), 0);
    if (history.defined()) history = cat({history, ids}, 1);
  }
  return stack(drawn).to_vector<Int>();
}

}  // namespace fusel::nn
