#include <fusel/autograd/grad_mode.h>
#include <fusel/losses/logits.h>
#include <fusel/nn/kernels/sample.h>
#include <fusel/nn/models/network.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/views.h>
#include <fusel/tensor/backend/launch.h>
#include <fusel/tensor/factories.h>

#include <algorithm>
#include <cmath>

namespace fusel::nn {
namespace {

using Int = std::int64_t;
using Sequences = std::vector<std::vector<Int>>;

void check_call(const Sequences& prompts, const GenerateOptions& o, const ModelSpec& spec) {
  if (o.max_new_tokens < 0) fail("generate: max_new_tokens cannot be {}", o.max_new_tokens);
  if (!(o.temperature >= 0 && std::isfinite(o.temperature)))
    fail("generate: temperature must be 0 or positive, but is {}", o.temperature);
  if (!(o.top_p > 0 && o.top_p <= 1)) fail("generate: top_p must be in (0, 1], but is {}", o.top_p);
  if (const Int size = o.vocab_size.value_or(1); size < 1 || size > spec.vocab_size)
    fail("generate: vocab_size is {}, but the model has {} ids", size, spec.vocab_size);
  for (std::uint64_t number = o.first_prompt; const std::vector<Int>& prompt : prompts) {
    if (prompt.empty() || std::ssize(prompt) > spec.max_positions) {
      fail("generate: prompt {} has {} tokens, but must have 1 to {}", number, prompt.size(),
           spec.max_positions);
    }
    for (const Int id : prompt) {
      if (id < 0 || id >= spec.vocab_size)
        fail("generate: prompt {} has token {}, outside the vocabulary of {}", number, id,
             spec.vocab_size);
    }
    ++number;
  }
}

/// What a forward pass is given. Only the last column's logits are wanted.
struct Input {
  std::vector<Int> ids;
  std::vector<Segment> segments;
};

/// Whole sequences, each after a document of padding. `starts` gets the columns where they begin.
Input padded_on_the_left(const Sequences& sequences, std::vector<Int>& starts) {
  const Int time = std::ssize(std::ranges::max(sequences, {}, &std::vector<Int>::size));
  Input input;
  for (const std::vector<Int>& sequence : sequences) {
    const Int padding = starts.emplace_back(time - std::ssize(sequence));
    input.ids.insert(input.ids.end(), padding, 0);
    input.ids.insert(input.ids.end(), sequence.begin(), sequence.end());
    if (padding > 0) input.segments.push_back({0, padding});
    input.segments.push_back({0, std::ssize(sequence)});
  }
  return input;
}

Input last_tokens(const Sequences& sequences) {
  Input input;
  for (const std::vector<Int>& sequence : sequences) {
    input.ids.push_back(sequence.back());
    input.segments.push_back({std::ssize(sequence) - 1, 1});
  }
  return input;
}

std::vector<Int> sample(Head head, const GenerateOptions& o, Int step) {
  head.hidden = select(head.hidden, 1, -1);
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
  check_call(prompts, options, spec);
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
  std::vector<KvCache> caches;
  for (Int step = 0; step < steps && std::ranges::count(running, true) > 0; ++step) {
    std::vector<Int> starts;
    const Input input =
        caches.empty() ? padded_on_the_left(sequences, starts) : last_tokens(sequences);
    const Int time = std::ssize(input.ids) / batch;
    if (caches.empty()) {
      const Shape slots{batch, kernels::round_up(time + steps - step, 64)};
      caches.assign(
          spec.layers.size(),
          KvCache(expand(from_vector(starts, {batch, 1}).to(device), slots).contiguous()));
    }
    const std::vector<Int> drawn = sample(
        network(from_vector(input.ids, {batch, time}).to(device), input.segments, caches).head,
        options, step);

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
      if (changes_rope(sequences[i])) caches.clear();
    }
  }
  return completions;
}

}  // namespace fusel::nn
