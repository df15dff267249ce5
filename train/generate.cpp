#include <fusel/train/detail/completions.h>
#include <fusel/train/detail/progress.h>
#include <fusel/train/detail/tokenizers.h>

#include <fmt/ranges.h>

namespace fusel::training {
namespace {

/// The documents whose prompts fit the model.
struct Questions {
  Questions(const data::TokenFile& file, const nn::ModelSpec& model, bool skip_bad) {
    std::vector<Int> too_long;
    for (Int number = 0; number < file.documents(); ++number) {
      const Int length = std::ssize(file.prompt(number, model.vocab_size));
      if (length > model.max_positions) {
        too_long.push_back(number + 1);
        continue;
      }
      numbers.push_back(number);
      longest = std::max(longest, length);
      without_prompt += length == 1 ? 1 : 0;
    }
    left_out = std::ssize(too_long);
    if (too_long.empty() || (skip_bad && !numbers.empty())) return;
    too_long.resize(std::min<Int>(left_out, 20));
    fail(
        "{}: {} prompts are longer than the model's {} positions, in documents {}{}; "
        "--skip-bad leaves them out",
        file.name(), left_out, model.max_positions, fmt::join(too_long, ", "),
        left_out > 20 ? " and more" : "");
  }

  std::vector<Int> numbers;
  Int longest = 0, left_out = 0, without_prompt = 0;
};

}  // namespace

std::string recipe_of_completions(const std::string& out) {
  return Completions::begun_recipe(out).dump();
}

Written write_completions(const InferenceOptions& o, const CompletionOptions& to) {
  const data::TokenFile file(o.tokens);
  data::require_prompts(file);
  const nn::ModelSpec spec = read_config(o.model);
  const Tokenizer tokenizer = Tokenizer::read(o.model);
  if (!o.allow_tokenizer_mismatch) require_same_ids(file, tokenizer);
  const Questions questions(file, spec, to.skip_bad);
  const Int total = std::ssize(questions.numbers);
  const auto asked = [&](Int i) -> Completion {
    const std::string id = file.record_id(questions.numbers[i]);
    return {id.empty() ? Json() : Json::parse(id),
            file.prompt(questions.numbers[i], spec.vocab_size)};
  };

  nn::GenerateOptions options = to.generation;
  options.stop_ids = tokenizer_of(file, tokenizer).stop_ids();
  options.vocab_size = o.vocab_size.value_or(spec.vocab_size);
  // The draws depend on a prompt's number and not on its batch, so --batch may change.
  const Json recipe{{"--model", model_hash(o.model)},
                    {"--tokens", file.checksum()},
                    {"--dtype", to_string(o.dtype)},
                    {"--vocab-size", o.vocab_size.value_or(spec.vocab_size)},
                    {"--max-new-tokens", options.max_new_tokens},
                    {"--temperature", options.temperature},
                    {"--top-p", options.top_p},
                    {"--seed", options.seed},
                    {"list of stop tokens", options.stop_ids}};
  Completions out(to.out, recipe, options.stop_ids, total, asked, to.overwrite);
  const Written& written = out.written();
  if (out.is_done()) return written;

  const Int& done = written.sequences;
  const auto model = nn::Decoder::load(o.model, o.dtype, o.device);
  const Int fitting = sequences_that_fit(spec, questions.longest, options.max_new_tokens, o);
  const Int batch = std::clamp<Int>(o.batch_size.value_or(fitting), 1, total);
  if (o.on_start) o.on_start();
  say("answers: up to {} tokens each, {} at a time\n", options.max_new_tokens, batch);
  if (questions.left_out > 0)
    say("{} prompts are left out, as they are too long\n", questions.left_out);
  if (questions.without_prompt > 0)
    say("{} texts have no prompt, and are continued from their first token\n",
        questions.without_prompt);
  if (done > 0)
    say("{} has {} of the {} completions already\n", out.unfinished().native(), done, total);

  Progress progress(done, total);
  const Int earlier_tokens = written.tokens;
  while (done < total) {
    std::vector<Completion> lines;
    std::vector<std::vector<Int>> prompts, answers;
    for (Int i = done; i < std::min(total, done + batch); ++i)
      prompts.push_back(lines.emplace_back(asked(i)).prompt);
    options.first_prompt = done;
    with_memory_advice([&] { answers = model->generate(prompts, options); },
                       "a smaller --batch or --max-new-tokens takes less");
    for (std::size_t i = 0; i < lines.size(); ++i) out.add({lines[i].id, prompts[i], answers[i]});
    const double rate = static_cast<double>(written.tokens - earlier_tokens) / progress.seconds();
    progress.show(done, fmt::format("{}/{} documents, {:.0f} tokens a second", done, total, rate));
  }
  out.finish();
  return written;
}

}  // namespace fusel::training
