#include <fusel/train/detail/completions.h>
#include <fusel/train/detail/tokenizers.h>

#include <fmt/ranges.h>

namespace fusel::training {
namespace {

/// Each rank's numbers, end to end.
std::vector<double> gather_all(const dist::Ranks& ranks, const std::vector<double>& own) {
  std::vector<double> sizes(ranks.size()), all;
  sizes[ranks.rank()] = static_cast<double>(own.size());
  for (int rank = 0; const double size : ranks.sum(sizes)) {
    const std::size_t end = all.size() + static_cast<std::size_t>(size);
    if (rank++ == ranks.rank()) all.insert(all.end(), own.begin(), own.end());
    all.resize(end);
  }
  return ranks.sum(all);
}

/// `generate`, once its inputs are open and checked.
struct Generation {
  Generation(const InferenceOptions& o, const CompletionOptions& to)
      : file(o.tokens), spec(read_config(o.model)), options(to.generation) {
    require_prompts(file);
    const Tokenizer tokenizer = Tokenizer::read(o.model);
    if (!o.allow_tokenizer_mismatch) require_same_ids(file, tokenizer);
    choose_documents(to.skip_bad);
    if (std::min(options.num_answers, options.max_new_tokens) < 1)
      fail("--num-answers and --max-new-tokens must be positive");
    options.stop_ids = tokenizer_of(file, tokenizer).stop_ids();
    options.vocab_size = o.vocab_size.value_or(spec.vocab_size);
    options.batch_size = o.batch_size;
    // The draws depend on a prompt's number alone, so --batch and the ranks may change.
    recipe = {{"--model", model_hash(o.model)},
              {"--tokens", file.checksum()},
              {"--dtype", to_string(o.dtype)},
              {"--vocab-size", o.vocab_size.value_or(spec.vocab_size)},
              {"--max-new-tokens", options.max_new_tokens},
              {"--temperature", options.temperature},
              {"--top-p", options.top_p},
              {"--top-k", options.top_k},
              {"--min-p", options.min_p},
              {"--repetition-penalty", options.repetition_penalty},
              {"--num-answers", options.num_answers},
              {"--seed", options.seed},
              {"list of stop tokens", options.stop_ids}};
    if (o.fp8_teacher) recipe["--teacher-dtype"] = "fp8";
  }

  /// Takes those whose prompts fit the model.
  void choose_documents(bool skip_bad) {
    std::vector<Int> too_long;
    for (Int number = 0; number < file.documents(); ++number) {
      const Int length = std::ssize(file.prompt(number, spec.vocab_size));
      if (length > spec.max_positions) {
        too_long.push_back(number + 1);
        continue;
      }
      numbers.push_back(number);
      longest = std::max(longest, length);
      without_prompt += length == 1 ? 1 : 0;
    }
    if (too_long.empty() || (skip_bad && !numbers.empty())) return;
    fail(
        "{}: {} prompts are longer than the model's {} positions, in documents {}{}; "
        "--skip-bad leaves them out",
        file.name(), too_long.size(), spec.max_positions,
        fmt::join(std::span(too_long).first(std::min<Int>(std::ssize(too_long), 20)), ", "),
        too_long.size() > 20 ? " and more" : "");
  }

  Int lines() const { return std::ssize(numbers) * options.num_answers; }
  Completion asked(Int line) const {
    const Int number = numbers[line / options.num_answers];
    const std::string id = file.record_id(number);
    return {id.empty() ? Json() : Json::parse(id), file.prompt(number, spec.vocab_size)};
  }
  void announce(Int batch_size) const {
    say("answers: up to {} tokens each, {} at a time\n", options.max_new_tokens, batch_size);
    if (const Int left_out = file.documents() - std::ssize(numbers); left_out > 0)
      say("{} prompts are left out, as they are too long\n", left_out);
    if (without_prompt > 0)
      say("{} texts have no prompt, and are continued from their first token\n", without_prompt);
  }

  data::TokenFile file;
  nn::ModelSpec spec;
  nn::GenerateOptions options;
  std::vector<Int> numbers;
  Int longest = 0, without_prompt = 0;
  Json recipe;
};

/// Runs the lines from `first` on through the ranks' engines, and calls `take` with each
/// answer, in the order of the lines.
void answer_lines(nn::Engine& engine, const dist::Ranks& ranks, const Generation& job, Int first,
                  const std::function<void(Int line, const std::vector<Int>&)>& take) {
  using Clock = std::chrono::steady_clock;
  const Int total = job.lines(), each = job.options.num_answers;
  std::map<Int, std::vector<Int>> early;  // These wait for a line before them.
  for (Int next = first + ranks.rank(), done = first; done < total;) {
    std::vector<double> ended;  // For each answer: its line, its length and its ids.
    // Ranks meet once a second, so that none waits for another's every step.
    const auto until = Clock::now() + std::chrono::seconds(ranks.size() > 1 ? 1 : 0);
    ranks.attempt([&] {
      do {
        for (; next < total && engine.size() < engine.batch_size(); next += ranks.size())
          engine.submit(next / each, job.asked(next).prompt, next % each);
        for (const auto& [prompt, index, tokens] : engine.step()) {
          ended.insert(ended.end(), {static_cast<double>(prompt * each + index),
                                     static_cast<double>(tokens.size())});
          ended.insert(ended.end(), tokens.begin(), tokens.end());
        }
      } while ((engine.size() > 0 || next < total) && Clock::now() < until);
    });
    ended = gather_all(ranks, ended);
    for (auto at = ended.begin(); at != ended.end(); at += 2 + static_cast<Int>(at[1]))
      early[static_cast<Int>(at[0])].assign(at + 2, at + 2 + static_cast<Int>(at[1]));
    for (; early.contains(done); early.erase(done++))
      ranks.attempt([&] { take(done, early[done]); });
  }
}

}  // namespace

std::string sampling_of_model(const std::string& folder) {
  const Json config = nn::parse_file(Tokenizer::read(folder), "generation_config.json");
  Json flags = Json::object();
  for (const std::string key : {"temperature", "top_k", "top_p", "min_p", "repetition_penalty"}) {
    std::string flag = "--" + key;
    std::ranges::replace(flag, '_', '-');
    const Json& value = member(config, key.c_str());
    if (value.is_null() || (key == "top_k" && value == -1)) continue;  // That is vLLM's "all".
    if (!value.is_number())
      fail("{}/generation_config.json: {} is {}, but must be a number", folder, key, brief(value));
    flags[flag] = value;
  }
  if (member(config, "do_sample") == false) flags["--temperature"] = 0;
  return flags.dump();
}

std::string recipe_of_completions(const std::string& out) {
  return Completions::begun_recipe(out).dump();
}

Written write_completions(const InferenceOptions& o, const CompletionOptions& to) {
  const dist::Ranks& ranks = o.ranks;
  std::unique_ptr<const Generation> job;
  std::unique_ptr<Completions> out;  // Only the first rank has one.
  const auto asked = [&](Int line) { return job->asked(line); };
  ranks.on_all([&] {
    job = std::make_unique<Generation>(o, to);
    if (ranks.is_first())
      out = std::make_unique<Completions>(to.out, job->recipe, job->options.stop_ids, job->lines(),
                                          asked, to.overwrite);
  });
  ranks.require_same([&] { return job->recipe.dump(); });
  if (ranks.from_first([&] { return out->is_done(); }) != 0)
    return out ? out->written() : Written{};
  const Int first = ranks.from_first([&] { return out->written().sequences; }),
            total = job->lines();

  const char* advice = "a smaller --batch or --max-new-tokens takes less";
  std::unique_ptr<nn::Decoder> model;
  std::unique_ptr<nn::Engine> engine;
  ranks.on_all([&] {
    model = load_teacher(o);
    const Int own = (total - first + ranks.size() - 1) / ranks.size();
    engine = with_memory_advice(
        [&] { return std::make_unique<nn::Engine>(*model, job->options, own, job->longest); },
        advice);
  });
  if (o.on_start && out) o.on_start();
  job->announce(engine->batch_size());
  if (out && first > 0)
    say("{} has {} of the {} completions already\n", out->unfinished().native(), first, total);

  Progress progress(first, total);
  double tokens = 0;
  const auto take = [&](Int line, const std::vector<Int>& answer) {
    if (!out) return;
    const Completion question = asked(line);
    out->add({question.id, question.prompt, answer});
    tokens += static_cast<double>(answer.size());
    progress.show(line + 1, fmt::format("{}/{} answers, {:.0f} tokens a second", line + 1, total,
                                        tokens / progress.seconds()));
  };
  with_memory_advice([&] { answer_lines(*engine, ranks, *job, first, take); }, advice);
  ranks.on_first([&] { out->finish(); });
  return out ? out->written() : Written{};
}

}  // namespace fusel::training
