// The commands that prune, save, score and sample a model.

#include "command.h"

namespace distill {
namespace {

struct Prune : Command {
  explicit Prune(CLI::App& parent)
      : Command(parent, "prune", "Keep the parts of a model that matter most on your tokens") {
    path("--model", job.model, input, "DIR", "A Hugging Face model")->required();
    path("--tokens", job.tokens, input, "FILE", "Token ids like those that the student is to learn")
        ->required();
    path("--out", to.out, local, "DIR", "Gets the smaller model, its tokenizer and pruning.json")
        ->required();
    flag("--overwrite", to.overwrite, local, "Replace another pruned model in --out");
    add_size(to.size);
    size("--max-tokens", job.max_tokens, recipe,
         "The tokens to measure and refit on (default: 2^29 / width on a GPU, 16384 on the CPU)", 2,
         INT32_MAX);
    add_token_bits();
    add_running();
  }

  int run() override {
    if (to.size == nn::PrunedSize{})
      throw Error("prune needs --size, --layers, --ffn, --heads or --width");
    fmt::print("{}", training::prune_model(job, to));
    return 0;
  }

  training::PruneOptions to;
};

struct Export : Command {
  explicit Export(CLI::App& parent)
      : Command(parent, "export", "Save the model in a run's last checkpoint") {
    path("--run", to.run, input, "DIR", "The --out of a run, which need not have finished")
        ->required();
    path("--out", to.out, local, "DIR", "Gets the model and its tokenizer")->required();
    choice("--dtype", job.dtype, recipe, {DType::f32, DType::bf16, DType::f16},
           "The dtype of the saved weights (default: the run's)")
        ->default_str("");
    flag("--overwrite", to.overwrite, local, "Replace another export in --out");
    add_tokenizer(to.tokenizer);
  }

  int run() override {
    if (is_given(job.dtype)) to.dtype = job.dtype;
    to.allow_tokenizer_mismatch = job.allow_tokenizer_mismatch;
    fmt::print("{}: the student after {} steps\n", to.out, training::export_model(to));
    return 0;
  }

  training::ExportOptions to;
};

struct Eval : Command {
  explicit Eval(CLI::App& parent) : Command(parent, "eval", "Score a model on tokens") {
    path("--model", job.model, input, "DIR", "A Hugging Face model")->required();
    path("--teacher", teacher, input, "DIR", "Also report KL from this model, and top-1 agreement");
    size("--vocab-size", job.vocab_size, recipe,
         "The teacher's ids that count (default: those that both models have)");
    path("--json", json, local, "FILE", "Also write the scores here");
    flag("--overwrite", overwrite, local, "Replace other scores in --json");
    add_reading();
  }

  int run() override {
    std::optional<ResultFile> file;
    job.ranks.on_first([&] {
      if (!json.empty()) file = ResultFile(json, {"nll", "perplexity", "tokens"}, overwrite);
    });
    training::Scores scores = training::score_model(job, teacher);
    job.ranks.on_first([&] {
      nlohmann::ordered_json result{{"nll", 0}, {"perplexity", 0}, {"tokens", scores.tokens}};
      for (const auto& [name, value] : scores.terms) result[name] = value;
      fmt::print("{}\n", result.dump());
      if (file) file->write(result.dump() + '\n');
    });
    return 0;
  }

  std::string teacher, json;
  bool overwrite = false;
};

struct Generate : Command {
  explicit Generate(CLI::App& parent)
      : Command(parent, "generate", "Let a model write each document's last turn") {
    nn::GenerateOptions& g = to.generation;
    path("--model", job.model, input, "DIR", "A Hugging Face model")->required();
    path("--tokens", job.tokens, input, "FILE", "Documents from fusel-prepare --data")->required();
    path("--out", to.out, local, "FILE",
         "Gets a JSON line of prompt and completion ids for each; an unfinished one is continued")
        ->required();
    flag("--overwrite", to.overwrite, local, "Replace the answers of another command in --out");
    flag("--skip-bad", to.skip_bad, local, "Leave out the prompts that are too long for the model");
    size("--vocab-size", job.vocab_size, recipe, "Draw only among this many ids");
    size("--max-new-tokens", g.max_new_tokens, recipe, "The most tokens in an answer");
    add_sampling("--temperature", g.temperature, g.top_p);
    size("--top-k", g.top_k, recipe, "Sample among this many likeliest tokens; 0 is all", 0);
    number("--min-p", g.min_p, recipe,
           "Sample among the tokens that have this share of the likeliest one's probability", 0, 1);
    number("--repetition-penalty", g.repetition_penalty, recipe,
           "Above 1, the tokens that a sequence has already are less likely", 1e-3, 1e3);
    size("--num-answers", g.num_answers, recipe,
         "The answers to each prompt, which get a line each", 1, 1 << 16);
    value("--seed", g.seed, recipe, "The seed of sampling");
    add_teacher_dtype();
    add_running("The most answers that a rank writes at once (default: from the memory)");
    add_ranks();
    app.footer(
        "The model's generation_config.json comes before the defaults of sampling that are shown.");
  }

  int run() override {
    std::string taken;
    job.ranks.on_all([&] {
      const Json begun = Json::parse(training::recipe_of_completions(to.out));
      if (!to.overwrite) adopt(to.out + ".unfinished", begun);
      const Json of_model = Json::parse(training::sampling_of_model(job.model));
      for (const auto& flag : of_model.items()) {
        if (app.count(flag.key()) > 0) continue;
        adopt(job.model + "/generation_config.json", {{flag.key(), flag.value()}});
        taken += fmt::format(" {} {}", flag.key(), flag.value().dump());
      }
    });
    job.on_start = [&, announce = job.on_start] {
      announce();
      if (!taken.empty()) std::cerr << "from the model's generation_config.json:" << taken << '\n';
    };
    const training::Written written = training::write_completions(job, to);
    if (!job.ranks.is_first()) return 0;
    fmt::print("{}: {} completions, {} tokens; {} ended with a stop token\n", to.out,
               written.sequences, written.tokens, written.stopped);
    return 0;
  }

  training::CompletionOptions to;
};

}  // namespace

void add_model_commands(CLI::App& app, Commands& all) {
  all.push_back(std::make_unique<Prune>(app));
  all.push_back(std::make_unique<Export>(app));
  all.push_back(std::make_unique<Eval>(app));
  all.push_back(std::make_unique<Generate>(app));
}

}  // namespace distill
