#include <fusel/autograd/grad_mode.h>
#include <fusel/losses/logits.h>
#include <fusel/nn/kernels/sample.h>
#include <fusel/nn/models/network.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/indexing.h>

#include <algorithm>
#include <cmath>

namespace fusel::nn {
namespace {

using Sequences = std::vector<std::vector<Int>>;

void check_options(const GenerateOptions& o, const ModelSpec& spec) {
  if (o.max_new_tokens < 0) fail("generate: max_new_tokens cannot be {}", o.max_new_tokens);
  if (!(o.temperature >= 0 && std::isfinite(o.temperature)))
    fail("generate: temperature must be 0 or positive, but is {}", o.temperature);
  if (!(o.top_p > 0 && o.top_p <= 1)) fail("generate: top_p must be in (0, 1], but is {}", o.top_p);
  if (const Int size = o.vocab_size.value_or(1); size < 1 || size > spec.vocab_size)
    fail("generate: vocab_size is {}, but the model has {} ids", size, spec.vocab_size);
}

/// Whole sequences, padded on the right, or with `decodes` only the last token of each.
TokenBatch batch_of(const Sequences& sequences, bool decodes, Device device) {
  const Int batch = std::ssize(sequences),
            max_len = std::ssize(std::ranges::max(sequences, {}, &std::vector<Int>::size)),
            time = decodes ? 1 : max_len;
  std::vector<Int> ids, lengths;
  for (const std::vector<Int>& sequence : sequences) {
    lengths.push_back(std::ssize(sequence));
    ids.insert(ids.end(), decodes ? sequence.end() - 1 : sequence.begin(), sequence.end());
    ids.resize(lengths.size() * time);
  }
  const Tensor seq_lens = from_vector(lengths, {batch, 1}).to(device);
  return {.ids = from_vector(ids, {batch, time}).to(device),
          .positions = decodes ? seq_lens - 1 : arange(time, DType::i64, device),
          .seq_lens = seq_lens,
          .max_len = max_len,
          .decodes = decodes};
}

/// The [batch, hidden_size] states of the sequences' last tokens.
Tensor last_states(const Tensor& hidden, const TokenBatch& batch) {
  if (batch.decodes) return squeeze(hidden, 1);
  const Tensor last = expand(unsqueeze(batch.seq_lens - 1, 2), hidden.shape().with(1, 1));
  return squeeze(gather(hidden, 1, last), 1);
}

std::vector<Int> sample(Head head, const TokenBatch& batch, const GenerateOptions& o, Int step) {
  head.hidden = last_states(head.hidden, batch);
  head.weight = slice(head.weight, 0, 0, o.vocab_size.value_or(INT64_MAX));
  const Tensor logits = packed(fusel::logits(head)), scores = empty_like(logits);
  const Tensor ids = empty({logits.size(0)}, DType::i64, logits.device());
  launch(logits.device(), lane_grid(logits, 1),
         kernels::Sample{.logits = lanes(logits, 1),
                         .scores = lanes(scores, 1),
                         .out = static_cast<Int*>(ids.data_ptr()),
                         .inv_temperature = 1 / std::clamp(o.temperature, 1e-30, 1e30),
                         .top_p = o.top_p,
                         .greedy = o.temperature == 0,
                         .first_row = kernels::scramble(o.seed) + o.first_prompt,
                         .step = static_cast<std::uint64_t>(step)});
  return ids.to_vector<Int>();
}

}  // namespace

Sequences Decoder::generate(const Sequences& prompts, const GenerateOptions& options) const {
  const Network& network = *network_;
  const ModelSpec& spec = network.spec;
  check_options(options, spec);
  network.require_fit(prompts, "generate: prompt", options.first_prompt);
  const NoGrad no_grad;
  const Device device = network.tokens->weight.device();
  const Int batch = std::ssize(prompts),
            steps = std::min(options.max_new_tokens, spec.max_positions);
  const auto changes_rope = [&](const std::vector<Int>& sequence) {
    return std::ranges::any_of(spec.layers, [&](const LayerSpec& layer) {
      return layer.attention.rope && layer.attention.rope->changes_at(std::ssize(sequence));
    });
  };

  // A row that has finished runs its last token again, and its draws are dropped.
  Sequences sequences = prompts, completions(batch);
  std::vector<bool> running(batch, true);
  std::vector<LayerState> states;
  for (Int step = 0; step < steps && std::ranges::count(running, true) > 0; ++step) {
    const TokenBatch input = batch_of(sequences, !states.empty(), device);
    const Int capacity = kernels::round_up(input.max_len + steps - step, 64);
    while (states.size() < network.layers.size())
      states.push_back(network.layers[states.size()]->mixer().make_state(batch, capacity));
    const std::vector<Int> drawn = sample(network(input, states).head, input, options, step);

    for (Int i = 0; i < batch; ++i) {
      if (!running[i]) continue;
      if (drawn[i] < 0)
        fail("generate: the logits after prompt {} are not finite", options.first_prompt + i);
      completions[i].push_back(drawn[i]);
      running[i] = std::ranges::count(options.stop_ids, drawn[i]) == 0 &&
                   std::ssize(sequences[i]) < spec.max_positions;
      if (!running[i]) continue;
      sequences[i].push_back(drawn[i]);
      // All that is cached was computed with LongRoPE's short frequencies.
      if (changes_rope(sequences[i])) states.clear();
    }
  }
  return completions;
}

}  // namespace fusel::nn
