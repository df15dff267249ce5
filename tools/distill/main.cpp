// fusel-distill: from a published model and your own tokens to a smaller model.

#include "commands.h"
#include "flags.h"
#include "progress.h"

#include <fmt/ranges.h>

#include <csignal>

namespace {

using distill::Int, distill::Settings;
using namespace flags;
namespace nn = fusel::nn;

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
void add_running(CLI::App& app, Settings& s) {
  add_device(app, s.device_name);
  add_choice(app, "--dtype", s.dtype, {fusel::DType::f32, fusel::DType::bf16},
             "The dtype of the models' weights");
  add_size(app, "--batch", s.batch, "The rows in each batch of each rank")->capture_default_str();
}

/// For the commands that generate.
std::vector<CLI::Option*> add_sampling(CLI::App& app, nn::GenerateOptions& o,
                                       const char* temperature_flag) {
  return {add_size(app, "--max-new-tokens", o.max_new_tokens, "The most tokens in a generated turn")
              ->capture_default_str(),
          app.add_option(temperature_flag, o.temperature,
                         "The temperature of sampling; 0 takes the likeliest token")
              ->check(CLI::Range(0.0, 1e30))
              ->capture_default_str(),
          app.add_option("--top-p", o.top_p,
                         "Sample among the fewest likeliest tokens that have this much mass")
              ->check(CLI::Range(1e-30, 1.0))
              ->capture_default_str()};
}

/// For the commands that write a cache.
void add_writing(CLI::App& app, Settings& s) {
  add_path(app, "--out", s.out, "DIR", "The cache; an unfinished one is continued")->required();
  app.add_option("--temperature", s.objective.temperature,
                 "The temperature of the stored distributions")
      ->capture_default_str();
  add_size(app, "--shard-rows", s.shard_rows, "The least number of tokens in a shard")
      ->capture_default_str();
}

void add_training(CLI::App& app, Settings& s) {
  CLI::Option* teacher =
      add_path(app, "--teacher", s.teacher, "DIR", "A model that teaches as the student learns");
  CLI::Option* tokens =
      add_path(app, "--tokens", s.tokens, "FILE",
               "Token ids; without a teacher, the student learns the next token alone");
  add_path(app, "--cache", s.cache, "DIR", "A teacher cache, which has its own tokens")
      ->excludes(teacher, tokens);
  add_path(app, "--out", s.out, "DIR", "Gets the log, the checkpoint and the model")->required();
  CLI::Option* resume = app.add_flag("--resume", s.resume, "Go on from the checkpoint in --out");
  app.add_flag("--overwrite", s.overwrite,
               "Replace the run in --out, at the new run's first checkpoint")
      ->excludes(resume);

  CLI::Option* student = add_path(app, "--student", s.student, "PATH",
                                  "A model's folder, or a config.json to start from scratch");
  CLI::Option* layers = add_size(app, "--layers", s.layers,
                                 "Keep this many of --student's layers, evenly spaced; without "
                                 "that, the layers of a new Llama (default 6)",
                                 1, 1024);
  app.add_option("--keep-layers", s.keep_layers,
                 "Keep these of --student's layers, as in 0,1,28,29")
      ->delimiter(',')
      ->needs(student)
      ->excludes(layers);
  app.add_option("--freeze", s.freeze,
                 "Do not train the parameters that have this in their name, as in embed_tokens or "
                 "'layers.[0-3]'")
      ->type_name("PATTERN");
  add_size(app, "--width", s.width, "A new Llama's hidden size (default 512)")->excludes(student);
  add_size(app, "--heads", s.heads, "Its attention heads (default: --width / 64)")
      ->excludes(student);

  add_objective(app, s.objective, s.tail);
  app.add_option("--hidden-weight", s.hidden_weight,
                 "The weight of a cosine term between the two models' hidden states")
      ->check(CLI::Range(0.0, 1e30))
      ->needs(teacher);
  app.add_option("--label-smoothing", s.objective.label_smoothing,
                 "The label smoothing of the hard term");
  app.add_option("--z-loss", s.objective.z_loss, "The factor of logsumexp² in the hard term");
  add_choice(app, "--method", s.objective.method, {fusel::Method::fused, fusel::Method::dense},
             "How the loss is computed");
  add_size(app, "--chunk-rows", s.objective.chunk_rows,
           "The rows of logits that the loss holds at once (default: chosen for the device)");

  CLI::Option* on_policy = app.add_option("--on-policy", s.on_policy,
                                          "The share of the steps in which the student writes the "
                                          "last turn, and the teacher scores it")
                               ->check(CLI::Range(0.0, 1.0))
                               ->needs(teacher);
  for (CLI::Option* option : add_sampling(app, s.generation, "--sample-temperature"))
    option->needs(on_policy);

  app.add_flag("--recompute", s.recompute,
               "Keep only each layer's input, and run the layer again in backward, to save memory");
  app.add_flag("--deterministic", s.deterministic, "Give the same bits on every run, on a GPU too");

  add_size(app, "--steps", s.steps, "The number of optimizer steps", 1, INT32_MAX)
      ->capture_default_str();
  add_size(app, "--accumulate", s.accumulate, "The batches whose gradients make one step", 1,
           1 << 16)
      ->capture_default_str();
  add_size(app, "--warmup", s.warmup,
           "The steps over which the learning rate rises (default: --steps / 20)", 0);
  app.add_option("--lr", s.lr, "The peak learning rate, which falls along a cosine to a tenth")
      ->capture_default_str();
  app.add_option("--weight-decay", s.weight_decay, "AdamW's weight decay, for the matrices only")
      ->capture_default_str();
  app.add_option("--clip", s.clip, "The gradient's largest norm")
      ->check(CLI::Range(1e-9, 1e30))
      ->capture_default_str();
  app.add_option("--seed", s.seed, "The seed of new weights, of the rows' order and of sampling")
      ->capture_default_str();
  add_size(app, "--save-every", s.save_every, "Steps between checkpoints")->capture_default_str();
  add_path(app, "--eval-tokens", s.eval_tokens, "FILE",
           "Held-out tokens, by which the model in --out/best is chosen");
  add_size(app, "--eval-every", s.eval_every, "Steps between evaluations")->capture_default_str();
  add_size(app, "--eval-max-tokens", s.eval_max_tokens,
           "The most held-out tokens that an evaluation reads", 2, INT64_MAX)
      ->capture_default_str();
}

/// CLI11 would only say that a command is required.
void refuse_unknown_command(const CLI::App& app, const std::string& word) {
  std::string names;
  for (const CLI::App* command : app.get_subcommands(nullptr)) {
    if (word.starts_with('-') || word == command->get_name()) return;
    names += (names.empty() ? "" : ", ") + command->get_name();
  }
  fusel::fail("there is no command {}; the commands are {}", fusel::brief(word), names);
}

}  // namespace

void distill::announce_packing(const std::string& source, const data::Batches& batches) {
  const std::optional<data::Packing>& found = batches.packing();
  if (!found) return;
  say("{}: {} documents in {} rows, {:.1f}% padding; {} were cut to fit --seq-len, and {} had "
      "nothing to count\n",
      source, found->documents, batches.rows(), 100 * found->padding, found->cut, found->uncounted);
}

void distill::announce_device(const Settings& settings) {
  const int others = settings.ranks.size() - 1;
  say("device: {}{}\n", describe(settings.device, settings.device_name),
      others > 0 ? fmt::format(", the first of {} ranks", others + 1) : "");
}

int main(int argc, char** argv) try {
  std::signal(SIGXFSZ, SIG_IGN);  // A limit on file sizes is then a write error, as a full disk is.
  std::signal(SIGPIPE, SIG_IGN);  // Ctrl-C also ends a `tee`, and the checkpoint is yet to come.
  Settings s;
  CLI::App app("Distils a language model into a smaller one that transformers loads.",
               "fusel-distill");
  app.require_subcommand(1);
  app.set_version_flag("--version", distill::describe_build);
  CLI::App& cache = *app.add_subcommand("cache", "Run a teacher over tokens, and store its top-k");
  CLI::App& importing =
      *app.add_subcommand("import", "Make a cache from vLLM, SGLang or axolotl JSON Lines");
  CLI::App& train = *app.add_subcommand("train", "Distil from a teacher or a cache");
  CLI::App& exporting = *app.add_subcommand("export", "Save the model in a run's last checkpoint");
  CLI::App& eval = *app.add_subcommand("eval", "Score a model on tokens");
  CLI::App& generate =
      *app.add_subcommand("generate", "Let a model write each document's last turn");

  add_path(cache, "--teacher", s.teacher, "DIR", "A Hugging Face model")->required();
  add_size(cache, "--top-k", s.top_k, "The ids to keep for each position", 1, fusel::max_top_k)
      ->capture_default_str();
  add_path(importing, "--input", s.input, "FILE", "JSON Lines with one request or sample a line")
      ->required();
  add_size(importing, "--vocab-size", s.objective.vocab_size,
           "The vocab_size in the teacher's config.json")
      ->required();
  importing.add_flag("--keep-generated", s.keep_generated,
                     "Also teach what was generated after a prompt that has log-probabilities");
  importing
      .add_option("--generated-temperature", s.generated_temperature,
                  "The temperature at which the generated tokens were scored")
      ->check(CLI::PositiveNumber);
  add_training(train, s);
  add_path(exporting, "--run", s.run, "DIR", "The --out of a run, which need not have finished")
      ->required();
  add_path(exporting, "--out", s.out, "DIR", "Gets the model and its tokenizer")->required();
  exporting.add_flag("--overwrite", s.overwrite, "Replace an earlier export in --out");
  for (CLI::App* command : {&importing, &train, &exporting}) {
    add_path(*command, "--tokenizer", s.tokenizer, "DIR",
             "A model's folder, whose tokenizer the student gets");
  }
  for (CLI::App* command : {&eval, &generate})
    add_path(*command, "--model", s.student, "DIR", "A Hugging Face model")->required();
  add_path(generate, "--tokens", s.tokens, "FILE", "Documents from fusel-prepare --data")
      ->required();
  add_path(generate, "--out", s.out, "FILE",
           "Gets a JSON line of prompt and completion ids for each; an unfinished one is continued")
      ->required();
  add_size(generate, "--vocab-size", s.objective.vocab_size, "Draw only among this many ids");
  add_sampling(generate, s.generation, "--temperature");
  generate.add_option("--seed", s.seed, "The seed of sampling")->capture_default_str();
  add_path(eval, "--teacher", s.teacher, "DIR",
           "Also report KL from this model, and top-1 agreement");
  add_path(eval, "--json", s.json, "FILE", "Also write the scores here");
  for (CLI::App* command : {&cache, &importing}) add_writing(*command, s);
  for (CLI::App* command : {&cache, &train, &eval, &generate}) add_running(*command, s);
  for (CLI::App* command : {&cache, &train, &eval}) {
    add_size(*command, "--seq-len", s.seq_len, "The tokens in each row", 2)->capture_default_str();
    command->add_option("--timeout", s.timeout, "The seconds that a rank waits for the others")
        ->check(CLI::Range(0.1, 1e9))
        ->capture_default_str();
    command
        ->add_option("--token-bits", s.token_bits,
                     "The width of the ids in a token file that has no header (default 16)")
        ->check(CLI::IsMember({16, 32, 64}));
  }
  for (CLI::App* command : {&train, &eval}) {
    add_size(*command, "--vocab-size", s.objective.vocab_size,
             "The columns that count, if the two models are padded differently");
  }
  for (CLI::App* command : {&cache, &eval}) {
    add_path(*command, "--tokens", s.tokens, "FILE",
             "Token ids from fusel-prepare, llm.c, nanoGPT or NumPy")
        ->required();
    add_size(*command, "--max-tokens", s.max_tokens, "Read only this many tokens from the start", 2,
             INT64_MAX);
  }
  for (CLI::App* command : app.get_subcommands(nullptr)) {
    command->add_flag("--allow-tokenizer-mismatch", s.allow_tokenizer_mismatch,
                      "Go on though the models or the tokens disagree on what an id means");
  }
  parse_strictly(app);

  const auto job = fusel::dist::Job::from_environment();
  try {
    if (argc > 1) refuse_unknown_command(app, argv[1]);
    app.parse(argc, argv);
    if (cache || train || eval || generate) s.device = device_named(s.device_name);
    if (cache || train || eval) {
      if (s.device.is_cuda()) s.device = job.device();
      const std::chrono::duration<double> timeout(s.timeout);
      s.ranks = distill::Ranks(fusel::dist::Communicator::world(s.device, timeout));
      s.ranks.require_same(
          [&] { return fmt::format("{}", fmt::join(argv + 1, argv + argc, "\n")); },
          "its flags are not those of rank 0; RANK=0 WORLD_SIZE=1 makes a process run alone");
    } else if (job.rank != 0) {
      return 0;  // The other commands are not divided, so the first rank does it all.
    }
    if (cache) distill::make_cache(s);
    if (importing) distill::import_cache(s);
    if (exporting) distill::export_model(s);
    if (eval) distill::evaluate(s);
    if (generate) distill::generate(s);
    if (train && !distill::train(s)) return 130;
    flush_output();
    return 0;
  } catch (const distill::Reported&) {
    return 1;
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0 && job.rank != 0) return 0;
    distill::let_first_rank_speak(job);
    return app.exit(error);
  } catch (const std::exception& error) {
    if (job.size > 1) distill::end_job(job, error);
    throw;
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "fusel-distill: %s\n", error.what());
  return 1;
}
