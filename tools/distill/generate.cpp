#include "completions.h"
#include "models.h"
#include "progress.h"
#include "tokenizer.h"

namespace distill {
namespace {

std::vector<Int> prompt_of(const data::TokenFile& file, Int number, const nn::ModelSpec& spec) {
  data::Document document = file.document(number, spec.vocab_size);
  document.tokens.resize(document.last_turn());
  if (std::ssize(document.tokens) > spec.max_positions) {
    fail("{}: the prompt of document {} has {} tokens, but the model has {} positions", file.name(),
         number + 1, document.tokens.size(), spec.max_positions);
  }
  return document.tokens;
}

}  // namespace

void warn_of_missing_prompts(Int count) {
  if (count == 0) return;
  say("warning: {} documents are continued from their first token alone, as all the rest counts; "
      "a text has no prompt, and --count-all hides a conversation's\n",
      count);
}

void generate(const Settings& s) {
  const data::TokenFile file(s.tokens);
  const Int total = file.documents();
  if (total == 0)
    fail("{}: this is one stream, which has no prompts; make documents with fusel-prepare --data",
         s.tokens);
  const nn::ModelSpec spec = read_config(s.student);
  const Tokenizer tokenizer = Tokenizer::read(s.student);
  require_same_ids(file, tokenizer, s);
  Int missing = 0;
  for (Int number = 0; number < total; ++number)
    missing += prompt_of(file, number, spec).size() == 1 ? 1 : 0;
  nn::GenerateOptions options = s.generation;
  options.stop_ids = tokenizer.stop_ids();
  options.seed = s.seed;
  options.vocab_size = s.objective.vocab_size;
  // The draws depend on a prompt's number and not on its batch, so --batch may change.
  const Json recipe{{"--model", model_hash(s.student)},
                    {"--tokens", file.checksum()},
                    {"--dtype", to_string(s.dtype)},
                    {"--max-new-tokens", options.max_new_tokens},
                    {"--temperature", options.temperature},
                    {"--top-p", options.top_p},
                    {"--seed", options.seed},
                    {"--vocab-size", options.vocab_size.value_or(spec.vocab_size)},
                    {"list of stop tokens", options.stop_ids}};
  Completions out(s.out, recipe, options.stop_ids, total,
                  [&](Int number) { return prompt_of(file, number, spec); });
  const auto model = nn::Decoder::load(s.student, s.dtype, s.device);
  announce_device(s);
  warn_of_missing_prompts(missing);
  if (out.size() > 0)
    say("{} has {} of the {} completions already\n", out.unfinished().native(), out.size(), total);

  Progress progress(out.size(), total);
  const Int earlier_tokens = out.tokens();
  while (out.size() < total) {
    std::vector<std::vector<Int>> prompts(std::min(s.batch, total - out.size())), completions;
    for (Int number = out.size(); auto& prompt : prompts) prompt = prompt_of(file, number++, spec);
    options.first_prompt = out.size();
    with_memory_advice([&] { completions = model->generate(prompts, options); },
                       "a smaller --batch or --max-new-tokens takes less");
    for (std::size_t i = 0; i < prompts.size(); ++i) out.add(prompts[i], completions[i]);
    const double rate = static_cast<double>(out.tokens() - earlier_tokens) / progress.seconds();
    progress.show(out.size(),
                  fmt::format("{}/{} documents, {:.0f} tokens a second", out.size(), total, rate));
  }
  out.finish();
  progress.end_line();
  fmt::print("{}: {} completions, {} tokens; {} ended with a stop token\n", s.out, total,
             out.tokens(), out.stopped());
}

}  // namespace distill
