// The scheduler, which is the same on every device. The cache is paged as in vLLM: a sequence takes
// blocks as it grows. If they run out, the youngest gives its own back and waits in the queue.

#include <fusel/autograd/grad_mode.h>
#include <fusel/nn/engine.h>
#include <fusel/nn/generate/runner.h>
#include <fusel/ops/detail/attention.h>
#include <fusel/tensor/memory.h>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace fusel::nn {
namespace {

constexpr Int prefill_tokens = 8192;
/// A sequence is admitted only if each that runs then has room for this many more tokens.
constexpr Int headroom = 128;

Int blocks_for(Int tokens) { return kernels::ceil_div(tokens, cache_block); }

GenerateOptions checked(const GenerateOptions& o, const ModelSpec& spec) {
  if (o.max_new_tokens < 0) fail("generate: max_new_tokens cannot be {}", o.max_new_tokens);
  if (!(o.temperature >= 0 && std::isfinite(o.temperature)))
    fail("generate: temperature must be 0 or positive, but is {}", o.temperature);
  if (!(o.top_p > 0 && o.top_p <= 1)) fail("generate: top_p must be in (0, 1], but is {}", o.top_p);
  if (!(o.min_p >= 0 && o.min_p <= 1))
    fail("generate: min_p must be in [0, 1], but is {}", o.min_p);
  if (o.top_k < 0) fail("generate: top_k cannot be {}", o.top_k);
  if (!(o.repetition_penalty > 0 && std::isfinite(o.repetition_penalty)))
    fail("generate: repetition_penalty must be positive, but is {}", o.repetition_penalty);
  if (std::min(o.num_answers, o.batch_size.value_or(1)) < 1)
    fail("generate: num_answers and batch_size must be positive");
  if (const Int size = o.vocab_size.value_or(1); size < 1 || size > spec.vocab_size)
    fail("generate: vocab_size is {}, but the model has {} ids", size, spec.vocab_size);
  return o;
}

struct Capacity {
  Int sequences, blocks, longest;
};

Capacity plan_capacity(const Decoder::Network& network, const GenerateOptions& o, Int sequences,
                       Int longest_prompt) {
  const ModelSpec& spec = network.spec;
  const Tensor& weight = network.tokens;
  const bool on_gpu = weight.device().is_cuda();
  const Int longest =
      std::min(longest_prompt + std::min(o.max_new_tokens, spec.max_positions), spec.max_positions);
  double block = 1, state = 0;  // All these are in bytes.
  for (const LayerSpec& layer : spec.layers) {
    const AttentionSpec& a = layer.attention;
    const int size = size_of(weight.dtype());
    if (const auto& h = layer.delta_net) {
      state += static_cast<double>(conv_taps * h->channels() * size +
                                   h->values() * h->key_dim * std::max(4, size));
    } else {
      block += static_cast<double>(2 * cache_block * a.num_kv_heads * a.head_dim * size);
    }
  }
  const double prefill = static_cast<double>(prefill_tokens + longest) *
                         spec.inference_bytes_per_token(weight.dtype()),
               row = state + static_cast<double>(16 * spec.vocab_size +
                                                 4 * spec.layers[0].attention.num_heads * longest),
               budget =
                   (on_gpu ? 0.85 : 0.5) * static_cast<double>(available_memory(weight.device())) -
                   prefill;
  // Past these many sequences, a step takes as much longer as it does more.
  const double usual = std::clamp(budget / 4 / row, 1.0, on_gpu ? 2048.0 : 64.0);
  sequences = std::clamp<Int>(sequences, 1, o.batch_size.value_or(static_cast<Int>(usual)));
  const double fitting = (budget - static_cast<double>(sequences) * row) / block;
  const Int blocks =
      o.cache_tokens ? blocks_for(*o.cache_tokens) : static_cast<Int>(std::max(0.0, fitting));
  if (blocks < blocks_for(longest)) {
    fail<OutOfMemory>(
        "generate: a prompt and its answer may have {} tokens, but the cache has room for {}",
        longest, blocks * cache_block);
  }
  return {sequences, std::min(blocks, sequences * blocks_for(longest)), longest};
}

}  // namespace

struct Engine::Scheduler {
  Scheduler(const Decoder& model, const GenerateOptions& given, Int sequences, Int longest)
      : network(model.network()),
        options(checked(given, network.spec)),
        longest_prompt(longest),
        capacity(plan_capacity(network, options, sequences, longest)),
        runner(model, options, capacity.blocks, capacity.sequences, capacity.longest),
        free_blocks(capacity.blocks),
        free_places(capacity.sequences) {
    for (std::vector<Int>* all : {&free_blocks, &free_places})
      std::iota(all->rbegin(), all->rend(), 0);
  }

  /// The last token of an answer is drawn at the model's last position, at the latest.
  Int tokens_left(const Sequence& s) const {
    return std::min(options.max_new_tokens - (s.length() - s.prompt_length),
                    network.spec.max_positions + 1 - s.length());
  }
  Int blocks_lacking(const Sequence& s, Int steps) const {
    return std::max<Int>(
        0, blocks_for(s.length() - 1 + std::min(steps, tokens_left(s))) - std::ssize(s.blocks));
  }
  void grow(Sequence& s, Int steps) {
    for (Int count = blocks_lacking(s, steps); count > 0; --count) {
      s.blocks.push_back(free_blocks.back());
      free_blocks.pop_back();
    }
  }
  void release(Sequence& s) {
    free_blocks.insert(free_blocks.end(), s.blocks.begin(), s.blocks.end());
    s.blocks.clear();
    free_places.push_back(s.place);
  }
  void requeue(Sequence& s) {
    release(s);
    waiting.push_front(std::move(s));
  }
  bool changes_rope(Int length) const {
    return std::ranges::any_of(network.spec.layers, [&](const LayerSpec& layer) {
      return layer.attention.rope && layer.attention.rope->changes_at(length);
    });
  }

  void admit() {
    Int room = std::ssize(free_blocks), tokens = 0;
    for (const Sequence& s : running) room -= blocks_lacking(s, headroom);
    std::size_t first = running.size();
    while (!waiting.empty() && std::ssize(running) < capacity.sequences &&
           (room -= blocks_lacking(waiting.front(), headroom)) >= 0) {
      grow(running.emplace_back(std::move(waiting.front())), 1);
      waiting.pop_front();
      running.back().place = free_places.back();
      free_places.pop_back();
      tokens += running.back().length();
      if (tokens < prefill_tokens) continue;
      runner.prefill(std::span(running).subspan(std::exchange(first, running.size())));
      tokens = 0;
    }
    runner.prefill(std::span(running).subspan(first));
  }

  /// The host looks for stop tokens only after a few steps, so the device seldom waits for it.
  Int make_room_for_steps() {
    Int steps = network.tokens.device().is_cpu() ? 4 : running.size() > 32 ? 8 : 16;
    for (const Sequence& s : running) {
      steps = std::min(steps, tokens_left(s));
      for (Int step = 1; step < steps; ++step)
        steps = changes_rope(s.length() + step) ? step : steps;
    }
    for (std::size_t i = 0; i < running.size();) {
      if (blocks_lacking(running[i], steps) <= std::ssize(free_blocks)) {
        grow(running[i++], steps);
      } else {
        requeue(running.back());
        running.pop_back();
      }
    }
    return steps;
  }

  /// Adds a column of what was drawn to its sequence, and says whether that has ended.
  bool extend(Sequence& s, const std::vector<Int>& drawn, std::size_t column) const {
    for (std::size_t i = column; i < drawn.size(); i += running.size()) {
      if (drawn[i] < 0) fail("generate: the logits after prompt {} are not finite", s.number);
      s.tokens.push_back(drawn[i]);
      if (std::ranges::count(options.stop_ids, drawn[i]) > 0) return true;
    }
    return tokens_left(s) == 0;
  }

  std::vector<Answer> step() {
    const NoGrad no_grad;
    admit();
    const Int steps = make_room_for_steps();
    const std::vector<Int> drawn =
        steps > 0 && !running.empty() ? runner.decode(running, steps) : std::vector<Int>{};
    std::vector<Answer> ended;
    std::vector<Sequence> going;
    for (std::size_t column = 0; Sequence & s : running) {
      if (extend(s, drawn, column++)) {
        ended.push_back({s.number, s.index, {s.tokens.begin() + s.prompt_length, s.tokens.end()}});
        release(s);
      } else if (changes_rope(s.length())) {
        // All that is cached has LongRoPE's short frequencies.
        s.rope_length = s.length();
        requeue(s);
      } else {
        going.push_back(std::move(s));
      }
    }
    running = std::move(going);
    return ended;
  }

  const Decoder::Network& network;
  const GenerateOptions options;
  const Int longest_prompt;
  const Capacity capacity;
  Runner runner;
  std::vector<Int> free_blocks, free_places;
  std::deque<Sequence> waiting;
  std::vector<Sequence> running;  // from the oldest to the youngest
};

Engine::Engine(const Decoder& model, const GenerateOptions& options, Int sequences,
               Int longest_prompt)
    : scheduler_(std::make_unique<Scheduler>(model, options, sequences, longest_prompt)) {}
Engine::~Engine() = default;

Int Engine::batch_size() const { return scheduler_->capacity.sequences; }
Int Engine::size() const {
  return std::ssize(scheduler_->waiting) + std::ssize(scheduler_->running);
}

void Engine::submit(std::uint64_t number, std::vector<Int> prompt, Int index) {
  scheduler_->network.require_fit({prompt}, "generate: prompt", number);
  const Int length = std::ssize(prompt);
  if (length > scheduler_->longest_prompt) {
    fail("generate: prompt {} has {} tokens, but the engine was made for {}", number, length,
         scheduler_->longest_prompt);
  }
  scheduler_->waiting.push_back({number, index, length, std::move(prompt), length});
}

std::vector<Answer> Engine::step() { return scheduler_->step(); }

std::vector<std::vector<Int>> Decoder::generate(const std::vector<std::vector<Int>>& prompts,
                                                const GenerateOptions& options) const {
  network_->require_fit(prompts, "generate: prompt", options.first_prompt);
  const Int each = checked(options, network_->spec).num_answers;
  std::vector<std::vector<Int>> answers(prompts.size() * each);
  if (prompts.empty()) return answers;
  Engine engine(*this, options, std::ssize(answers),
                std::ssize(std::ranges::max(prompts, {}, &std::vector<Int>::size)));
  for (Int i = 0; i < std::ssize(answers); ++i)
    engine.submit(options.first_prompt + i / each, prompts[i / each], i % each);
  while (engine.size() > 0) {
    for (auto& [prompt, index, tokens] : engine.step())
      answers[(prompt - options.first_prompt) * each + index] = std::move(tokens);
  }
  return answers;
}

}  // namespace fusel::nn
