// fusel-distill: from a published model and your own tokens to a smaller model.

#include "commands.h"
#include "flags.h"

#include <csignal>

namespace {

using distill::Int, distill::Settings;
using namespace flags;

template <class T>
CLI::Option* add_size(CLI::App& app, const char* flag, T& value, const char* help, Int least = 1,
                      Int most = 1 << 24) {
  return app.add_option(flag, value, help)->check(CLI::Range(least, most));
}

CLI::Option* add_path(CLI::App& app, const char* flag, std::string& value, const char* kind,
                      const char* help) {
  return app.add_option(flag, value, help)->type_name(kind);
}

/// For the commands that run a model.
void add_running(CLI::App& app, Settings& s, std::string& device) {
  add_device(app, device);
  add_choice(app, "--dtype", s.dtype, {fusel::DType::f32, fusel::DType::bf16}, "Of the models");
  add_size(app, "--seq-len", s.seq_len, "Tokens in a window", 2)->capture_default_str();
  add_size(app, "--batch", s.batch, "Windows at a time")->capture_default_str();
}

/// For the commands that write a cache.
void add_writing(CLI::App& app, Settings& s) {
  add_path(app, "--out", s.out, "DIR", "The cache; an unfinished one is continued")->required();
  app.add_option("--temperature", s.objective.temperature, "Of the stored distributions")
      ->capture_default_str();
  add_size(app, "--shard-rows", s.shard_rows, "Tokens in a shard, about")->capture_default_str();
}

void add_training(CLI::App& app, Settings& s) {
  CLI::Option* teacher =
      add_path(app, "--teacher", s.teacher, "DIR", "A model that teaches as the student learns");
  CLI::Option* tokens = add_path(app, "--tokens", s.tokens, "FILE",
                                 "With no teacher, the student learns the labels alone");
  add_path(app, "--cache", s.cache, "DIR", "A teacher cache, which has its own tokens")
      ->excludes(teacher, tokens);
  add_path(app, "--out", s.out, "DIR", "Gets the log, the checkpoint and the model")->required();
  CLI::Option* resume = app.add_flag("--resume", s.resume, "Go on from the checkpoint in --out");
  app.add_flag("--overwrite", s.overwrite, "Replace the run in --out")->excludes(resume);

  CLI::Option* student = add_path(app, "--student", s.student, "PATH",
                                  "A model's folder, or a config.json to start from scratch");
  add_size(app, "--layers", s.layers, "Of a new Llama-family student (default 6)", 1, 1024)
      ->excludes(student);
  add_size(app, "--width", s.width, "Its width (default 512)")->excludes(student);
  add_size(app, "--heads", s.heads, "Its heads (default: one for each 64 of width)")
      ->excludes(student);

  add_objective(app, s.objective, s.tail);
  app.add_option("--label-smoothing", s.objective.label_smoothing, "Of the hard term");
  app.add_option("--z-loss", s.objective.z_loss, "Of the hard term");
  app.add_option_function<std::string>(
         "--method",
         [&](const std::string& name) {
           s.objective.method = name == "dense" ? fusel::Method::dense : fusel::Method::fused;
         },
         "Default: fused")
      ->check(CLI::IsMember({"fused", "dense"}));
  add_size(app, "--chunk-rows", s.objective.chunk_rows, "Default: the library chooses");

  add_size(app, "--steps", s.steps, "Of the optimizer", 1, INT32_MAX)->capture_default_str();
  add_size(app, "--accumulate", s.accumulate, "Batches in a step", 1, 1 << 16)
      ->capture_default_str();
  add_size(app, "--warmup", s.warmup, "Steps (default: a twentieth)", 0);
  app.add_option("--lr", s.lr, "The peak, which falls along a cosine to a tenth")
      ->capture_default_str();
  app.add_option("--weight-decay", s.weight_decay, "Of AdamW")->capture_default_str();
  app.add_option("--clip", s.clip, "The gradient's largest norm")
      ->check(CLI::Range(1e-9, 1e30))
      ->capture_default_str();
  app.add_option("--seed", s.seed, "Of new weights and the windows' order")->capture_default_str();
  add_size(app, "--save-every", s.save_every, "Steps between checkpoints")->capture_default_str();
  add_path(app, "--eval-tokens", s.eval_tokens, "FILE", "Held-out tokens");
  add_size(app, "--eval-every", s.eval_every, "Steps between evaluations")->capture_default_str();
  add_size(app, "--eval-max-tokens", s.eval_max_tokens, "How many of them to use", 2, INT64_MAX)
      ->capture_default_str();
}

}  // namespace

int main(int argc, char** argv) try {
  std::signal(SIGXFSZ, SIG_IGN);  // a limit on file sizes is then a write error, as a full disk is
  std::signal(SIGPIPE, SIG_IGN);  // Ctrl-C also ends a `tee`, and the checkpoint is yet to come
  Settings s;

  std::string device;
  CLI::App app("Distils a language model into a smaller one that transformers loads.",
               "fusel-distill");
  app.require_subcommand(1);
  CLI::App& cache = *app.add_subcommand("cache", "Run a teacher over tokens, and store its top-k");
  CLI::App& importing =
      *app.add_subcommand("import", "Make a cache from vLLM, SGLang or axolotl JSON Lines");
  CLI::App& train = *app.add_subcommand("train", "Distil from a teacher or a cache");
  CLI::App& eval = *app.add_subcommand("eval", "Score a model on tokens");

  add_path(cache, "--teacher", s.teacher, "DIR", "A Hugging Face model")->required();
  add_size(cache, "--top-k", s.top_k, "Ids to keep", 1, fusel::max_top_k)->capture_default_str();
  add_path(importing, "--input", s.input, "FILE", "One sequence a line")->required();
  add_size(importing, "--vocab-size", s.objective.vocab_size, "As in the teacher's config.json")
      ->required();
  add_training(train, s);
  add_path(eval, "--model", s.student, "DIR", "A Hugging Face model")->required();
  add_path(eval, "--teacher", s.teacher, "DIR",
           "Also report KL from this model, and top-1 agreement");
  add_path(eval, "--json", s.json, "FILE", "Also write the scores here");
  for (CLI::App* command : {&cache, &importing}) add_writing(*command, s);
  for (CLI::App* command : {&cache, &train, &eval}) add_running(*command, s, device);
  for (CLI::App* command : {&train, &eval}) {
    add_size(*command, "--vocab-size", s.objective.vocab_size,
             "The columns that count, if the two models are padded differently");
  }
  for (CLI::App* command : {&cache, &eval}) {
    add_path(*command, "--tokens", s.tokens, "FILE", "From prepare.py, llm.c or nanoGPT")
        ->required();
    add_size(*command, "--max-tokens", s.max_tokens, "Use only the first so many", 2, INT64_MAX);
  }
  CLI11_PARSE(app, argc, argv);

  s.device = device_named(device);
  if (cache) distill::make_cache(s);
  if (importing) distill::import_cache(s);
  if (eval) distill::evaluate(s);
  if (train && s.cache.empty() && s.tokens.empty())
    distill::refuse("train needs --cache or --tokens");
  return train && !distill::train(s) ? 130 : 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "fusel-distill: %s\n", error.what());
  return 1;
}
