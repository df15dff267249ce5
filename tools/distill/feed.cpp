#include "feed.h"

#include <fusel/io/detail/file.h>

#include "progress.h"

#include <omp.h>

#include <cmath>

namespace distill {
namespace {

/// A default step shrinks so that a pass has this many, since few large steps teach little.
constexpr Int least_steps_in_a_pass = 100;

Int divided_up(Int a, Int b) { return (a + b - 1) / b; }

/// Rows hold the longest document, and for on-policy steps the longest prompt with its answer.
void choose_lengths(Settings& s, const Inputs& inputs) {
  Int limit = std::min(data::longest_default_row, inputs.student.max_positions);
  if (inputs.teacher) limit = std::min(limit, inputs.teacher->max_positions);
  if (s.flags.is_set(s.seq_len)) limit = s.seq_len;
  Int wanted = data::default_seq_len(inputs.source);
  if (inputs.held_out)
    wanted = std::max(wanted, data::default_seq_len(*inputs.held_out, s.eval_max_tokens));
  if (s.on_policy > 0) {
    const auto& file = std::get<data::TokenFile>(inputs.source);
    data::require_prompts(file);
    Int prompt = 0, answer = 0;
    for (Int number = 0; number < file.documents(); ++number) {
      const Int length = std::ssize(file.prompt(number, INT64_MAX));
      prompt = std::max(prompt, length);
      answer = std::max(answer, file.length(number) - length);
    }
    s.flags.choose(s.generation.max_new_tokens, std::min({answer > 0 ? answer : 1024, Int{2048},
                                                          std::max(limit / 2, limit - prompt)}));
    wanted = std::max(wanted, prompt + s.generation.max_new_tokens);
  }
  s.flags.choose(s.seq_len, std::min(wanted, limit));
  if (s.on_policy > 0 && s.generation.max_new_tokens >= s.seq_len) {
    fail("--max-new-tokens {} leaves no room for a prompt in --seq-len {}",
         s.generation.max_new_tokens, s.seq_len);
  }
}

}  // namespace

Feed::Feed(Settings& s, const Inputs& inputs, const Checkpoint* resumed) : s_(s) {
  choose_lengths(s, inputs);
  batching_ = s.batching(inputs.student.vocab_size);
  generation_ = s.generation;
  generation_.stop_ids = inputs.tokenizer.stop_ids();
  generation_.seed = s.seed;
  // If every step is on-policy, the documents need no answers.
  if (s.on_policy < 1) batches_.emplace(inputs.source, batching_);
  if (s.on_policy > 0)
    prompts_.emplace(std::get<data::TokenFile>(inputs.source), generation_.max_new_tokens,
                     batching_);
  choose_step_rows(resumed);

  const double steps = std::ceil(s.epochs / passes_in_a_step() * (1 - 1e-12));
  if (steps > INT32_MAX && !s.flags.is_set(s.steps))
    fail("--epochs {} would take over {} steps", s.epochs, INT32_MAX);
  s.flags.choose(s.steps, static_cast<Int>(std::min<double>(steps, INT32_MAX)));
  if (resumed != nullptr && s.steps < resumed->steps()) {
    fail(
        "{}: the run has {} steps, and can be extended, but not cut to {}; export saves the "
        "student "
        "as it is",
        s.out, resumed->steps(), s.steps);
  }
  s.flags.choose(s.warmup, s.steps / 20);
}

void Feed::choose_step_rows(const Checkpoint* resumed) {
  const auto rows_and_positions = [](const auto& all) {
    return std::pair(all.rows(), all.positions());
  };
  const auto [rows, positions] =
      batches_ ? rows_and_positions(*batches_) : rows_and_positions(prompts_.value());
  tokens_in_a_row_ = static_cast<double>(positions) / static_cast<double>(rows);
  const auto rows_for = [&](Int tokens) {
    return std::max<Int>(1, std::llround(static_cast<double>(tokens) / tokens_in_a_row_));
  };
  const Int ranks = s_.ranks.size();
  const Int batch =
      s_.flags.is_given(s_.batch)
          ? s_.batch
          : std::clamp<Int>(rows / least_steps_in_a_pass / ranks, 1, rows_for(default_step_tokens));
  const Int asked = ranks * batch * (s_.flags.is_given(s_.accumulate) ? s_.accumulate : 1);
  step_rows_ = resumed != nullptr ? resumed->recipe.step_rows
               : s_.step_tokens   ? std::max(ranks, rows_for(*s_.step_tokens))
                                  : asked;
  // A smaller --batch alone only divides a step further, as when memory has run out.
  if (resumed != nullptr && s_.flags.is_given(s_.batch) && !s_.step_tokens &&
      (s_.flags.is_given(s_.accumulate) ? step_rows_ != asked : step_rows_ % asked != 0)) {
    fail(
        "{}: the run began with another --batch: a step had {} rows, but the ranks × --batch × "
        "--accumulate are {}",
        s_.out, step_rows_, asked);
  }
  if (step_rows_ < ranks)
    fail("{}: a step has {} rows, too few for {} ranks", s_.out, step_rows_, ranks);
}

double Feed::passes_in_a_step() const {
  const auto rows = static_cast<double>(step_rows_);
  return (batches_ ? (1 - s_.on_policy) * rows / static_cast<double>(batches_->rows()) : 0) +
         (prompts_ ? s_.on_policy * rows / static_cast<double>(prompts_->rows()) : 0);
}

void Feed::announce() const {
  if (batches_) announce_packing(*batches_);
  if (prompts_) {
    say("on-policy: answers of up to {} tokens; {} prompts are left out, as they leave no room for "
        "that in a row of {}\n",
        generation_.max_new_tokens, prompts_->left_out(), s_.seq_len);
  }
  say("steps: {} of {} rows, about {:.0f} tokens, with --batch {}{}; {:.2f} passes over the data\n",
      s_.steps, step_rows_, tokens_in_a_row_ * static_cast<double>(step_rows_), s_.batch,
      s_.recompute ? " and --recompute" : "", passes_in_a_step() * static_cast<double>(s_.steps));
}

Int Feed::on_policy_before(Int step) const {
  // In floating point, 100 · 0.29 is a little under 29.
  return static_cast<Int>(static_cast<double>(step) * s_.on_policy + 1e-6);
}

data::Batch Feed::sample() const {
  return batches_ ? batches_->in_order(0, 1) : data::pack({{{0, 0}, {false, true}}}, batching_);
}

std::vector<data::Span> Feed::own_rows(Int first) const {
  const auto part = [](data::Span whole, Int number, Int parts) -> data::Span {
    const Int begin = whole.count * number / parts, end = whole.count * (number + 1) / parts;
    return {whole.first + begin, end - begin};
  };
  const data::Span own = part({first, step_rows_}, s_.ranks.rank(), s_.ranks.size());
  std::vector<data::Span> batches(divided_up(own.count, s_.batch));
  for (Int i = 0; data::Span & rows : batches) rows = part(own, i++, std::ssize(batches));
  return batches;
}

std::future<std::vector<data::Batch>> Feed::start(Int step, const nn::Decoder& student) {
  const Int written = on_policy_before(step);
  if (is_on_policy(step))
    return std::async(std::launch::deferred, &Feed::write, this, written * step_rows_,
                      std::cref(student));
  return std::async(s_.device.is_cuda() ? std::launch::async : std::launch::deferred, &Feed::read,
                    this, (step - written) * step_rows_, current_stream(s_.device));
}

std::vector<data::Batch> Feed::read(Int first, Stream compute) {
  // A new pool of threads would cost more than it saves.
  if (s_.device.is_cuda()) omp_set_num_threads(1);
  const StreamGuard guard(copies_);
  std::vector<data::Batch> parts;
  for (const data::Span rows : own_rows(first)) {
    const data::Batch& batch =
        parts.emplace_back(batches_.value().shuffled(rows.first, rows.count));
    for (const Tensor& x :
         {batch.tokens, batch.labels, batch.ids, batch.logprobs, batch.tail_logprob}) {
      if (x.defined()) x.record_stream(compute);
    }
  }
  copies_.synchronize();
  return parts;
}

std::vector<data::Batch> Feed::write(Int first, const nn::Decoder& student) {
  std::vector<data::Batch> parts;
  for (const data::Span rows : own_rows(first)) {
    const std::vector<std::vector<Int>> prompts = prompts_.value().shuffled(rows.first, rows.count);
    // A prompt's draws go by its place in the step, however ranks and batches divide that.
    generation_.first_prompt = first * s_.seq_len +  // No row has that many prompts.
                               prompts_.value().count_in(first, rows.first - first);
    std::vector<data::Document> documents;
    for (const std::vector<Int>& turn : student.generate(prompts, generation_)) {
      data::Document document{prompts[documents.size()], {}};
      document.counted.resize(document.tokens.size(), false);
      document.tokens.insert(document.tokens.end(), turn.begin(), turn.end());
      document.counted.resize(document.tokens.size(), true);
      documents.push_back(std::move(document));
    }
    parts.push_back(data::pack(documents, batching_));
  }
  return parts;
}

}  // namespace distill
