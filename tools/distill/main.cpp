// fusel-distill: from a published model and your own tokens to a smaller model.

#include "commands.h"
#include "flags.h"
#include "progress.h"
#include "signals.h"

#include <fmt/ranges.h>

namespace {

using distill::Int, distill::Role, distill::Settings, fusel::DType;
using namespace flags;

/// Declares the flags of one command. One without a role is never stored.
struct Command {
  using Stored = std::optional<Role>;

  Command(CLI::App& parent, Settings& settings, const char* name, const char* help)
      : app(*parent.add_subcommand(name, help)), s(settings) {}

  template <class T>
  CLI::Option* stored(CLI::Option* option, T& field, Stored role) {
    return role ? s.flags.add(app, option, field, *role) : option;
  }
  CLI::Option* flag(const char* name, bool& field, Stored role, const char* help) {
    return stored(app.add_flag(name, field, help), field, role);
  }
  /// The help shows the default, unless it says how that is chosen.
  template <class T>
  CLI::Option* value(const char* name, T& field, Stored role, const char* help) {
    CLI::Option* option = stored(app.add_option(name, field, help), field, role);
    if constexpr (std::is_arithmetic_v<T>) {
      if (std::strstr(help, "default") == nullptr) option->capture_default_str();
    }
    return option;
  }
  CLI::Option* number(const char* name, double& field, Stored role, const char* help, double least,
                      double most = 1e30) {
    return value(name, field, role, help)->check(CLI::Range(least, most));
  }
  template <class T>
  CLI::Option* size(const char* name, T& field, Stored role, const char* help, Int least = 1,
                    Int most = 1 << 24) {
    return value(name, field, role, help)->check(CLI::Range(least, most));
  }
  CLI::Option* path(const char* name, std::string& field, Stored role, const char* kind,
                    const char* help) {
    return value(name, field, role, help)->type_name(kind);
  }
  template <class T>
  CLI::Option* choice(const char* name, T& field, Stored role, std::vector<T> choices,
                      const char* help) {
    return stored(add_choice(app, name, field, std::move(choices), help), field, role);
  }

  CLI::App& app;
  Settings& s;
};

constexpr auto recipe = Role::recipe, may_change = Role::free, input = Role::input;

/// For the commands that run a model.
void add_running(Command& c, const char* batch_help) {
  add_device(c.app, c.s.device_name);
  c.choice("--dtype", c.s.dtype, recipe, {DType::f32, DType::bf16},
           "The dtype of the models' weights (default: bf16 on a GPU, and f32 on the CPU)")
      ->default_str("");
  c.size("--batch", c.s.batch, may_change, batch_help);
}

/// For the commands that divide rows among ranks.
void add_rows(Command& c) {
  add_running(c, "The rows that a rank runs at once (default: from the data and the memory)");
  c.size("--seq-len", c.s.seq_len, recipe,
         "The tokens in a row (default: what holds the longest document, up to 16384; 512 for a "
         "stream)",
         2);
  c.value("--token-bits", c.s.token_bits, may_change,
          "The width of the ids in a token file that has no header (default 16)")
      ->check(CLI::IsMember({16, 32, 64}));
  c.number("--timeout", c.s.timeout, {}, "The seconds that a rank waits for one that is silent",
           0.1, 1e9);
}

/// For the commands that read tokens from the start.
void add_reading(Command& c) {
  c.path("--tokens", c.s.tokens, input, "FILE",
         "Token ids from fusel-prepare, llm.c, nanoGPT or NumPy")
      ->required();
  c.size("--max-tokens", c.s.max_tokens, {}, "Read only this many tokens from the start", 2,
         INT64_MAX);
  add_rows(c);
}

void add_sampling(Command& c, const char* temperature_flag, const char* length_help) {
  fusel::nn::GenerateOptions& o = c.s.generation;
  c.size("--max-new-tokens", o.max_new_tokens, recipe, length_help);
  c.number(temperature_flag, o.temperature, recipe,
           "The temperature of sampling; 0 takes the likeliest token", 0);
  c.number("--top-p", o.top_p, recipe,
           "Sample among the fewest likeliest tokens that have this much mass", 1e-30, 1);
}

/// For the commands that write a cache.
void add_writing(Command& c) {
  c.path("--out", c.s.out, {}, "DIR", "The cache; an unfinished one is continued")->required();
  c.value("--temperature", c.s.objective.temperature, recipe,
          "The temperature of the stored distributions");
  c.size("--shard-rows", c.s.shard_rows, {}, "The least number of tokens in a shard");
}

void add_tokenizer(Command& c) {
  c.path("--tokenizer", c.s.tokenizer, {}, "DIR",
         "A model's folder, whose tokenizer the student gets");
}

void add_cache(Command& c) {
  c.path("--teacher", c.s.teacher, input, "DIR", "A Hugging Face model")->required();
  c.size("--top-k", c.s.top_k, recipe, "The ids to keep for each position", 1, fusel::max_top_k);
  add_writing(c);
  add_reading(c);
}

void add_import(Command& c) {
  c.path("--input", c.s.input, input, "FILE", "JSON Lines with one request or sample a line")
      ->required();
  c.size("--vocab-size", c.s.objective.vocab_size, recipe,
         "The vocab_size in the teacher's config.json")
      ->required();
  c.flag("--keep-generated", c.s.keep_generated, recipe,
         "Also teach what was generated after a prompt that has log-probabilities");
  c.value("--generated-temperature", c.s.generated_temperature, recipe,
          "The temperature at which the generated tokens were scored")
      ->check(CLI::PositiveNumber);
  add_tokenizer(c);
  add_writing(c);
}

void add_student(Command& c) {
  Settings& s = c.s;
  CLI::Option* student = c.path("--student", s.student, input, "PATH",
                                "A model's folder, or a config.json to start from scratch");
  CLI::Option* layers = c.size("--layers", s.layers, recipe,
                               "Keep this many of --student's layers, evenly spaced; without that, "
                               "the layers of a new Llama (default 6)",
                               1, 1024);
  c.value("--keep-layers", s.keep_layers, recipe,
          "Keep these of --student's layers, as in 0,1,28,29")
      ->delimiter(',')
      ->excludes(layers);
  c.size("--width", s.width, recipe, "A new Llama's hidden size (default 512)")->excludes(student);
  c.size("--heads", s.heads, recipe, "Its attention heads (default: --width / 64)")
      ->excludes(student);
  c.value("--freeze", s.freeze, recipe,
          "Do not train the parameters that have this in their name, as in embed_tokens or "
          "'layers.[0-3]'")
      ->type_name("PATTERN");
  c.size("--vocab-size", s.objective.vocab_size, recipe,
         "The ids that the student has (default: those that both models have)");
  add_tokenizer(c);
}

void add_loss(Command& c) {
  Settings& s = c.s;
  fusel::LossOptions& o = s.objective;
  add_objective(c.app, o, s.tail,
                [&](CLI::Option* option, auto& field) { c.stored(option, field, recipe); });
  c.value("--label-smoothing", o.label_smoothing, recipe, "The label smoothing of the hard term");
  c.value("--z-loss", o.z_loss, recipe, "The factor of logsumexp² in the hard term");
  c.number("--hidden-weight", s.hidden_weight, recipe,
           "The weight of a cosine term between the two models' hidden states", 0);
  c.value("--teacher-layers", s.teacher_layers, recipe,
          "The teacher's layer for each of the student's, in that term (default: the one that it "
          "came from, or that is as deep)")
      ->delimiter(',');
  c.number("--on-policy", s.on_policy, recipe,
           "The share of the steps in which the student writes the last turn, and the teacher "
           "scores it",
           0, 1);
  add_sampling(c, "--sample-temperature",
               "The most tokens in such a turn (default: those of the data's longest)");
  c.choice("--method", o.method, may_change, {fusel::Method::fused, fusel::Method::dense},
           "How the loss is computed");
  c.size("--chunk-rows", o.chunk_rows, may_change,
         "The rows of logits that the loss holds at once (default: chosen for the device)");
}

void add_steps(Command& c) {
  Settings& s = c.s;
  add_rows(c);
  CLI::Option* epochs =
      c.number("--epochs", s.epochs, may_change, "The passes over the data", 1e-9, 1e9);
  c.size("--steps", s.steps, may_change, "The optimizer's steps (default: from --epochs)", 1,
         INT32_MAX)
      ->excludes(epochs);
  CLI::Option* accumulate =
      c.size("--accumulate", s.accumulate, may_change, "The batches in a step", 1, 1 << 16);
  c.size("--step-tokens", s.step_tokens, recipe,
         "The tokens in a step, over all ranks (default: from --batch, or else 16384 for each "
         "rank, and fewer if a pass would have under 100 steps)",
         1, INT32_MAX)
      ->excludes(accumulate);
  c.value("--lr", s.lr, recipe,
          "The peak learning rate, which falls along a cosine to a tenth (default: from the "
          "student's width and start)");
  c.size("--warmup", s.warmup, recipe,
         "The steps over which the learning rate rises (default: a twentieth)", 0, INT32_MAX);
  c.value("--weight-decay", s.weight_decay, recipe, "AdamW's weight decay, for the matrices only");
  c.number("--clip", s.clip, recipe, "The gradient's largest norm", 1e-9);
  c.value("--seed", s.seed, recipe, "The seed of new weights, of the rows' order and of sampling");
  c.flag("--recompute", s.recompute, may_change,
         "Keep only each layer's input, and run the layer again in backward, to save memory "
         "(default: if one row would not fit otherwise)");
  c.flag("--deterministic", s.deterministic, may_change,
         "Give the same bits on every run, on a GPU too");
}

void add_train(Command& c) {
  Settings& s = c.s;
  CLI::Option* teacher =
      c.path("--teacher", s.teacher, input, "DIR", "A model that teaches as the student learns");
  CLI::Option* tokens =
      c.path("--tokens", s.tokens, input, "FILE",
             "Token ids; without a teacher, the student learns the next token alone");
  c.path("--cache", s.cache, input, "DIR", "A teacher cache, which has its own tokens")
      ->excludes(teacher, tokens);
  c.path("--out", s.out, {}, "DIR", "Gets the log, the checkpoint and the model")->required();
  c.flag("--resume", s.resume, {}, "Go on from the checkpoint in --out, with its settings");
  c.flag("--overwrite", s.overwrite, {},
         "Replace the run in --out, at the new run's first checkpoint");
  add_student(c);
  add_loss(c);
  add_steps(c);

  c.number("--save-minutes", s.save_minutes, may_change, "Minutes between checkpoints", 0);
  c.size("--save-every", s.save_every, may_change, "Also save after this many steps");
  CLI::Option* held_out = c.path("--eval-tokens", s.eval_tokens, input, "FILE",
                                 "Held-out tokens, by which the model in --out/best is chosen");
  c.path("--eval-cache", s.eval_cache, input, "DIR", "A held-out cache, in place of those")
      ->excludes(held_out);
  c.size("--eval-every", s.eval_every, may_change,
         "Steps between evaluations (default: a quarter of the steps, and at most 200)");
  c.size("--eval-max-tokens", s.eval_max_tokens, may_change,
         "The most held-out tokens that an evaluation reads", 2, INT64_MAX);
}

void add_export(Command& c) {
  c.path("--run", c.s.run, input, "DIR", "The --out of a run, which need not have finished")
      ->required();
  c.path("--out", c.s.out, {}, "DIR", "Gets the model and its tokenizer")->required();
  c.choice("--dtype", c.s.dtype, recipe, {DType::f32, DType::bf16, DType::f16},
           "The dtype of the saved weights (default: the run's)")
      ->default_str("");
  c.flag("--overwrite", c.s.overwrite, {}, "Replace another export in --out");
  add_tokenizer(c);
}

void add_eval(Command& c) {
  c.path("--model", c.s.student, input, "DIR", "A Hugging Face model")->required();
  c.path("--teacher", c.s.teacher, input, "DIR",
         "Also report KL from this model, and top-1 agreement");
  c.size("--vocab-size", c.s.objective.vocab_size, recipe,
         "The teacher's ids that count (default: those that both models have)");
  c.path("--json", c.s.json, {}, "FILE", "Also write the scores here");
  c.flag("--overwrite", c.s.overwrite, {}, "Replace other scores in --json");
  add_reading(c);
}

void add_generate(Command& c) {
  Settings& s = c.s;
  c.path("--model", s.student, input, "DIR", "A Hugging Face model")->required();
  c.path("--tokens", s.tokens, input, "FILE", "Documents from fusel-prepare --data")->required();
  c.path("--out", s.out, {}, "FILE",
         "Gets a JSON line of prompt and completion ids for each; an unfinished one is continued")
      ->required();
  c.flag("--overwrite", s.overwrite, {}, "Replace the answers of another command in --out");
  c.flag("--skip-bad", s.skip_bad, {}, "Leave out the prompts that are too long for the model");
  c.size("--vocab-size", s.objective.vocab_size, recipe, "Draw only among this many ids");
  add_sampling(c, "--temperature", "The most tokens in an answer");
  c.value("--seed", s.seed, recipe, "The seed of sampling");
  add_running(c, "The prompts to continue at once (default: from the memory)");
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

void distill::announce_packing(const data::Batches& batches) {
  const std::optional<data::Packing>& found = batches.packing();
  if (!found) return;
  say("{}: {} documents in {} rows of {}, {:.1f}% padding; {} were cut to fit, and {} had nothing "
      "to count\n",
      name_of(batches.source()), found->documents, batches.rows(), batches.max_time(),
      100 * found->padding, found->cut, found->uncounted);
  if (found->left_out > 0)
    say("{} have an answer that is left out, as its prompt leaves no room in a row\n",
        found->left_out);
}

void distill::announce_device(const Settings& settings) {
  const int others = settings.ranks.size() - 1;
  say("device: {}{}, in {}\n", describe(settings.device, settings.device_name),
      others > 0 ? fmt::format(", the first of {} ranks", others + 1) : "",
      to_string(settings.dtype));
}

int main(int argc, char** argv) try {
  distill::turn_signals_into_errors();
  Settings s;
  CLI::App app("Distils a language model into a smaller one that transformers loads.",
               "fusel-distill");
  app.require_subcommand(1);
  app.set_version_flag("--version", distill::describe_build);
  const auto command = [&](const char* name, void (*add)(Command&), const char* help) -> CLI::App& {
    Command made(app, s, name, help);
    add(made);
    made.flag("--allow-tokenizer-mismatch", s.allow_tokenizer_mismatch, may_change,
              "Go on though the models or the tokens disagree on what an id means");
    return made.app;
  };
  const CLI::App& cache =
      command("cache", add_cache, "Run a teacher over tokens, and store its top-k");
  const CLI::App& importing =
      command("import", add_import, "Make a cache from vLLM, SGLang or axolotl JSON Lines");
  const CLI::App& train = command("train", add_train, "Distil from a teacher or a cache");
  const CLI::App& exporting =
      command("export", add_export, "Save the model in a run's last checkpoint");
  const CLI::App& eval = command("eval", add_eval, "Score a model on tokens");
  const CLI::App& generate =
      command("generate", add_generate, "Let a model write each document's last turn");
  parse_strictly(app);

  const auto job = fusel::dist::Job::from_environment();
  try {
    if (argc > 1) refuse_unknown_command(app, argv[1]);
    app.parse(argc, argv);
    s.flags.close();
    if (cache || train || eval || generate) s.device = device_named(s.device_name);
    if (!s.flags.is_given(s.dtype)) s.dtype = s.device.is_cuda() ? DType::bf16 : DType::f32;
    if (cache || train || eval) {
      if (s.device.is_cuda()) s.device = job.device();
      s.ranks = distill::Ranks(s.device, std::chrono::duration<double>(s.timeout));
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
