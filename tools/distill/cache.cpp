// The two commands that write a teacher cache.

#include "command.h"

namespace distill {
namespace {

struct Writing : Command {
  Writing(CLI::App& parent, const char* name, const char* help) : Command(parent, name, help) {
    path("--out", to.out, local, "DIR", "The cache; an unfinished one is continued")->required();
    value("--temperature", to.temperature, recipe, "The temperature of the stored distributions");
    size("--shard-rows", to.shard_rows, local, "The least number of tokens in a shard");
  }

  int report(const training::Written& written) const {
    if (job.ranks.is_first())
      fmt::print("{}: {} sequences, {} tokens\n", to.out, written.sequences, written.tokens);
    return 0;
  }

  training::CacheOptions to;
};

struct Cache : Writing {
  explicit Cache(CLI::App& parent)
      : Writing(parent, "cache", "Run a teacher over tokens, and store its top-k") {
    path("--teacher", job.model, input, "DIR", "A Hugging Face model")->required();
    size("--top-k", to.top_k, recipe, "The ids to keep for each position (default: 16)", 1,
         max_top_k);
    size("--samples", to.samples, recipe,
         "The ids to draw from the rest, which take the bias out of forward KL's gradient "
         "(default: 32, or none beside --top-k)",
         0, max_top_k);
    add_reading();
  }

  int run() override {
    job.ranks.on_all([&] {
      adopt(to.out + ": it holds a cache of another source",
            Json::parse(training::recipe_of_cache(to.out)));
    });
    if (!is_set(to.top_k)) choose(to.samples, 32);
    choose(to.top_k, 16);
    return report(training::make_cache(job, to));
  }
};

struct Import : Writing {
  explicit Import(CLI::App& parent)
      : Writing(parent, "import", "Make a cache from vLLM, SGLang or axolotl JSON Lines") {
    path("--input", from.input, input, "FILE", "JSON Lines with one request or sample a line")
        ->required();
    size("--vocab-size", from.vocab_size, recipe, "The vocab_size in the teacher's config.json")
        ->required()
        ->default_str("");
    flag("--keep-generated", from.lines.keep_generated, recipe,
         "Also teach what was generated after a prompt that has log-probabilities");
    value("--generated-temperature", from.lines.generated_temperature, recipe,
          "The temperature at which the generated tokens were scored")
        ->check(CLI::PositiveNumber);
    add_tokenizer(from.tokenizer);
  }

  int run() override {
    from.allow_tokenizer_mismatch = job.allow_tokenizer_mismatch;
    return report(training::import_cache(from, to));
  }

  training::ImportCacheOptions from;
};

}  // namespace

void add_cache_commands(CLI::App& app, Commands& all) {
  all.push_back(std::make_unique<Cache>(app));
  all.push_back(std::make_unique<Import>(app));
}

}  // namespace distill
