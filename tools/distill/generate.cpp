#include "completions.h"
#include "models.h"
#include "progress.h"
#include "tokenizer.h"

#include <fmt/ranges.h>

namespace distill {
namespace {

/// The documents whose prompts fit the model.
struct Questions {
  Questions(const data::TokenFile& file, const nn::ModelSpec& model, const Settings& s) {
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
    if (too_long.empty() || (s.skip_bad && !numbers.empty())) return;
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

/// As many sequences as have room for their keys and values, and as keep the device busy.
Int sequences_that_fit(const nn::ModelSpec& model, Int longest_prompt, const Settings& s) {
  const Int slots =
      longest_prompt + std::min(s.generation.max_new_tokens, model.max_positions) + 64;
  double bytes = static_cast<double>(longest_prompt) * inference_bytes_per_token(model, s.dtype) +
                 16.0 * static_cast<double>(model.vocab_size);
  for (const auto& layer : model.layers)
    bytes += static_cast<double>(2 * slots * layer.attention.num_kv_heads *
                                 layer.attention.head_dim * size_of(s.dtype));
  return static_cast<Int>(
      std::clamp(memory_budget(s.device) / bytes, 1.0, s.device.is_cuda() ? 512.0 : 16.0));
}

}  // namespace

void generate(Settings& s) {
  const data::TokenFile file(s.tokens);
  data::require_prompts(file);
  const nn::ModelSpec spec = read_config(s.student);
  const Tokenizer tokenizer = Tokenizer::read(s.student);
  require_same_ids(file, tokenizer, s);
  const Questions questions(file, spec, s);
  const Int total = std::ssize(questions.numbers);
  const auto asked = [&](Int i) -> Completion {
    const std::string id = file.record_id(questions.numbers[i]);
    return {id.empty() ? Json() : Json::parse(id),
            file.prompt(questions.numbers[i], spec.vocab_size)};
  };

  if (Json begun = Completions::begun_recipe(s.out); !s.overwrite && begun.is_object())
    at_place(s.out + ".unfinished", [&] { s.flags.adopt(begun); });
  s.flags.choose(s.objective.vocab_size, spec.vocab_size);
  nn::GenerateOptions options = s.generation;
  options.stop_ids = tokenizer_of(file, tokenizer).stop_ids();
  options.seed = s.seed;
  options.vocab_size = s.objective.vocab_size;
  // The draws depend on a prompt's number and not on its batch, so --batch may change.
  Json recipe = s.flags.values(Role::recipe);
  recipe.update({{"--model", model_hash(s.student)},
                 {"--tokens", file.checksum()},
                 {"list of stop tokens", options.stop_ids}});
  Completions out(s.out, recipe, options.stop_ids, total, asked, s.overwrite);

  if (!out.is_done()) {
    const auto model = nn::Decoder::load(s.student, s.dtype, s.device);
    s.flags.choose(s.batch, std::min(total, sequences_that_fit(spec, questions.longest, s)));
    announce_device(s);
    say("answers: up to {} tokens each, {} at a time\n", options.max_new_tokens, s.batch);
    if (questions.left_out > 0)
      say("{} prompts are left out, as they are too long\n", questions.left_out);
    if (questions.without_prompt > 0)
      say("{} texts have no prompt, and are continued from their first token\n",
          questions.without_prompt);
    if (out.size() > 0)
      say("{} has {} of the {} completions already\n", out.unfinished().native(), out.size(),
          total);

    Progress progress(out.size(), total);
    const Int earlier_tokens = out.tokens();
    while (out.size() < total) {
      std::vector<Completion> lines;
      std::vector<std::vector<Int>> prompts, answers;
      for (Int i = out.size(); i < std::min(total, out.size() + s.batch); ++i)
        prompts.push_back(lines.emplace_back(asked(i)).prompt);
      options.first_prompt = out.size();
      with_memory_advice([&] { answers = model->generate(prompts, options); },
                         "a smaller --batch or --max-new-tokens takes less");
      for (std::size_t i = 0; i < lines.size(); ++i) out.add({lines[i].id, prompts[i], answers[i]});
      const double rate = static_cast<double>(out.tokens() - earlier_tokens) / progress.seconds();
      progress.show(out.size(), fmt::format("{}/{} documents, {:.0f} tokens a second", out.size(),
                                            total, rate));
    }
    out.finish();
  }
  fmt::print("{}: {} completions, {} tokens; {} ended with a stop token\n", s.out, total,
             out.tokens(), out.stopped());
}

}  // namespace distill
