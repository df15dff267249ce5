#include <fusel/losses/logits.h>
#include <fusel/nn/generate/runner.h>
#include <fusel/nn/kernels/sample.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/detail/attention.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/indexing.h>
#include <fusel/ops/reduce.h>

#include <bit>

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

/// A few sizes of batch, each with its graph, serve all. An idle row costs little.
Int bucket_of(Int rows) {
  const auto whole = static_cast<Int>(std::bit_ceil(static_cast<std::uint64_t>(rows)));
  return kernels::round_up(rows, std::max<Int>(16, whole / 4));
}

}  // namespace

Runner::Runner(const Decoder& model, const GenerateOptions& options, Int blocks, Int sequences,
               Int longest)
    : network_(model.network()),
      options_(options),
      device_(network_.tokens.device()),
      longest_(longest),
      idle_{0, 0, 1, {0}, 1, {blocks}, sequences},
      // For a single row, cuBLAS takes a kernel that is twice as slow.
      ids_(empty({kernels::round_up(sequences, 8), 1}, DType::i64, device_)),
      indices_(empty({5, ids_.size(0), 1}, DType::i64, device_)),
      table_(empty({ids_.size(0), kernels::ceil_div(longest, cache_block)}, DType::i64, device_)),
      graphs_(device_) {
  for (const auto& layer : network_.layers)
    states_.push_back(
        layer->mixer().make_state(blocks + 1, sequences + 1, network_.tokens.dtype(), device_));
  for (const Tensor& weight : model.parameters()) weights_.emplace_back(weight, weight.data_ptr());
  if (options.repetition_penalty != 1)
    history_ = empty({ids_.size(0), longest}, DType::i64, device_);
}

Tensor Runner::on_device(const std::vector<Int>& values, const Shape& shape) const {
  return from_vector(values, shape).to(device_);
}

/// Each list is a row, filled up with its first value.
void Runner::write_lists(const Tensor& to, const std::vector<const Sequence*>& rows,
                         std::vector<Int> Sequence::* list) const {
  std::size_t width = 0;
  for (const Sequence* s : rows) width = std::max(width, (s->*list).size());
  std::vector<Int> all;
  for (const Sequence* s : rows) {
    all.insert(all.end(), (s->*list).begin(), (s->*list).end());
    all.resize(all.size() + width - (s->*list).size(), (s->*list)[0]);
  }
  const Tensor lists = on_device(all, {std::ssize(rows), std::ssize(all) / std::ssize(rows)}),
               own = narrow(to, 0, 0, lists.size(0));
  own.copy_(narrow(lists, 1, 0, 1));
  narrow(own, 1, 0, lists.size(1)).copy_(lists);
}

void Runner::forget_graphs_of_moved_weights() {
  for (auto& [weight, address] : weights_) {
    if (std::exchange(address, weight.data_ptr()) != weight.data_ptr()) graphs_.clear();
  }
}

void Runner::prefill(std::span<const Sequence> sequences) const {
  std::vector<Int> ids, documents, seq_lens, slots, places;
  for (const Sequence& s : sequences) {
    for (Int t = 0; t + 1 < s.length(); ++t) {
      ids.push_back(s.tokens[t]);
      seq_lens.push_back(std::max(s.rope_length, t + 1));
      slots.push_back(slot_of(s, t));
    }
    places.resize(ids.size(), s.place);
    if (s.length() > 1) documents.push_back(s.length() - 1);
  }
  if (ids.empty()) return;
  const Shape row{1, std::ssize(ids)};
  TokenBatch batch = TokenBatch::of_rows(on_device(ids, row), documents);
  batch.seq_lens = on_device(seq_lens, row);
  batch.max_len = std::ranges::max(seq_lens);
  batch.slots = on_device(slots, row);
  batch.places = on_device(places, row);
  network_(std::move(batch), states_);
}

void Runner::sample(const Tensor& logits) const {
  const GenerateOptions& o = options_;
  const bool cuts = o.temperature > 0 && o.top_k > 0 && o.top_k < logits.size(1);
  const Tensor kth = cuts ? packed(select(topk(logits, o.top_k).values, 1, -1)) : Tensor{};
  launch(
      device_, lane_grid(logits, 1),
      kernels::Sample{.logits = lanes(logits, 1),
                      .kth = span(kth),
                      .streams = data_of<Int>(select(indices_, 0, 3)),
                      .out = data_of<Int>(ids_),
                      .temperature = o.temperature > 0 ? std::clamp(o.temperature, 1e-30, 1e30) : 0,
                      .top_p = o.top_p,
                      .log_min_p = std::log(o.min_p)});
}

void Runner::step(Int rows) const {
  const auto own = [&](const Tensor& all) { return narrow(all, 0, 0, rows); };
  const Tensor ids = maximum(own(ids_), 0), positions = own(select(indices_, 0, 0));
  Head head = network_({.ids = ids,
                        .positions = positions,
                        .seq_lens = own(select(indices_, 0, 1)),
                        .max_len = longest_,
                        .slots = own(select(indices_, 0, 2)),
                        .block_table = own(table_),
                        .places = own(select(indices_, 0, 4))},
                       states_)
                  .head;
  const Int vocab = options_.vocab_size.value_or(network_.spec.vocab_size);
  // A prompt may have ids that cannot be drawn, and a penalty needs a logit for each.
  if (!history_.defined()) head.weight = narrow(head.weight, 0, 0, vocab);
  Tensor z = squeeze(logits(head), 1);
  if (history_.defined()) {
    own(history_).copy_(scatter(own(history_), 1, positions, ids));
    z = narrow(penalised(z, own(history_), options_.repetition_penalty), 1, 0, vocab);
  }
  sample(packed(z));
}

std::vector<Int> Runner::decode(std::span<const Sequence> sequences, Int steps) {
  const Int used = std::ssize(sequences),
            rows = device_.is_cuda() ? std::min(bucket_of(used), ids_.size(0)) : used;
  std::vector<const Sequence*> all(rows, &idle_);
  std::vector<Int> last(rows), indices(steps * 5 * rows);
  for (Int row = 0; row < rows; ++row) {
    if (row < used) all[row] = &sequences[row];
    const Sequence& s = *all[row];
    last[row] = s.tokens.back();
    const std::uint64_t stream = kernels::scramble(kernels::scramble(options_.seed) + s.number) +
                                 (static_cast<std::uint64_t>(s.index) << 32);
    for (Int step = 0, at = row; step < steps; ++step) {
      const Int length = s.length() + step;
      for (const Int value : {length - 1, length, slot_of(s, length - 1),
                              static_cast<Int>(stream + (length - s.prompt_length)), s.place})
        indices[std::exchange(at, at + rows)] = value;
    }
  }
  narrow(ids_, 0, 0, rows).copy_(from_vector(last, {rows, 1}));
  write_lists(table_, all, &Sequence::blocks);
  if (history_.defined()) write_lists(history_, all, &Sequence::tokens);
  const Tensor plan = on_device(indices, {steps, 5, rows, 1}),
               drawn = empty({steps, used, 1}, DType::i64, device_);
  forget_graphs_of_moved_weights();
  for (Int i = 0; i < steps; ++i) {
    narrow(indices_, 1, 0, rows).copy_(select(plan, 0, i));
    graphs_.run(rows, [&] { step(rows); });
    select(drawn, 0, i).copy_(narrow(ids_, 0, 0, used));
  }
  return drawn.to_vector<Int>();
}

}  // namespace fusel::nn
