// fusel-compare: distils one student five ways, and checks that the ways which must agree do.

#include "flags.h"
#include "report.h"

#include <CLI/CLI.hpp>
#include <fmt/core.h>

namespace {

using namespace fusel;
using namespace flags;

struct Arguments {
  std::optional<std::string> text, json;
  std::string device;
  std::int64_t vocab = 0;
  compare::Settings settings;
  bool overwrite = false;
};

void describe(CLI::App& app, Arguments& args) {
  compare::Settings& s = args.settings;
  const auto size = [&](const char* flag, auto& value, std::int64_t least, std::int64_t most,
                        const char* help) {
    app.add_option(flag, value, help)->check(CLI::Range(least, most));
  };
  const auto number = [&](const char* flag, auto& value, const char* help) {
    app.add_option(flag, value, help)->capture_default_str();
  };
  app.add_option("--text", args.text, "The text to learn (default: a made-up language)")
      ->type_name("FILE");
  app.add_option("--json", args.json, "Also write the results, with every step's loss")
      ->type_name("FILE");
  app.add_flag("--overwrite", args.overwrite, "Replace earlier results in --json");
  add_device(app, args.device);
  add_choice(app, "--dtype", s.dtype, {DType::f32, DType::bf16, DType::f64},
             "The dtype of both models");
  number("--seed", s.seed, "The seed of the initial weights and the batches");
  number("--lr", s.lr, "AdamW's learning rate, which falls linearly to 0");

  size("--steps", s.steps, 1, 10'000'000, "The steps of each student (default 150)");
  size("--teacher-steps", s.teacher_steps, 1, 10'000'000,
       "Default: up to 5 times --steps, and about 2 passes over the text");
  size("--batch", s.batch, 1, 1 << 20, "Rows a step (default 512; 4096 in a large run)");
  size("--vocab", args.vocab, 2, 1 << 24,
       "The most words to keep (default 4096; 65536 in a large run)");
  size("--context", s.context, 1, 1024, "Words that a prediction sees (default 3)");
  size("--width", s.width, 1, 1 << 16, "The student's hidden size (default 32; 64 in a large run)");
  size("--teacher-width", s.teacher_width, 1, 1 << 16,
       "The teacher's hidden size (default: 4 times --width)");
  size("--chunk-rows", s.objective.chunk_rows, 1, 1 << 20,
       "The rows of logits that a fused loss holds at once");

  add_objective(app, s.objective, s.tail, [](CLI::Option*, auto&) {});
  size("--top-k", s.top_k, 1, max_top_k, "The teacher's ids that the top-k ways keep (default 32)");
}

void default_to(std::int64_t& value, std::int64_t usual) {
  if (value == 0) value = usual;
}

bool run(Arguments args) {
  compare::Settings& s = args.settings;
  require_a_term(s.objective);
  s.device = device_named(args.device);
  const std::string source = args.text.value_or("the built-in text");
  const std::string text = args.text ? compare::read_text(source) : compare::builtin_text();
  // A large teacher would learn a small text by heart, and then have nothing to teach.
  const bool large = s.device.is_cuda() && text.size() >= 8'000'000;
  default_to(args.vocab, large ? 65536 : 4096);
  const compare::Corpus corpus = compare::make_corpus(text, source, args.vocab, s.context);
  std::optional<ResultFile> json;
  if (args.json) {
    json = ResultFile(*args.json, {"methods", "agreements"}, args.overwrite);
    json->require_room_for({});  // No two runs take the same time.
  }

  default_to(s.steps, 150);
  default_to(s.batch, large ? 4096 : 512);
  default_to(s.width, large ? 64 : 32);
  default_to(s.teacher_width, 4 * s.width);
  default_to(s.teacher_steps, std::min(5 * s.steps, 2 * std::ssize(corpus.train) / s.batch + 30));

  // The dense way holds at least four arrays of logits, and the teacher has AdamW's two moments.
  const auto floats = [](std::int64_t a, std::int64_t b) {
    return 4 * static_cast<double>(a) * static_cast<double>(b);
  };
  require_memory(s.device,
                 4 * floats(s.batch, corpus.vocab) +
                     3 * floats(s.teacher_width, corpus.vocab + s.context * s.teacher_width),
                 fmt::format("--batch {} with --teacher-width {} and {} words", s.batch,
                             s.teacher_width, corpus.vocab));

  fmt::print("{}: {} words to train on, {} held out, vocabulary {}\n", source, corpus.train.size(),
             corpus.held_out.size(), corpus.vocab);
  fmt::print("{}, {}: width {} from {}, {} steps of {} rows, {:g} × {} + {:g} × labels\n\n",
             flags::describe(s.device, args.device), to_string(s.dtype), s.width, s.teacher_width,
             s.steps, s.batch, s.objective.soft_weight, to_string(s.objective.divergence),
             s.objective.hard_weight);
  std::fflush(stdout);
  const compare::Report report{source, corpus.vocab, s, compare::train_all(corpus, s)};
  fmt::print("\n{}", report.table());
  if (json) json->write(report.json());
  flush_output();
  return report.agreed();
}

}  // namespace

int main(int argc, char** argv) try {
  CLI::App app("Distils one student five ways, and checks that the ways which must agree do.",
               "fusel-compare");
  Arguments args;
  describe(app, args);
  app.footer("A run is large if it has a GPU and a text of 8 MB, such as the built-in one.");
  app.set_version_flag("--version", "fusel-compare " FUSEL_VERSION);
  parse_strictly(app);
  CLI11_PARSE(app, argc, argv);
  return run(std::move(args)) ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "fusel-compare: %s\n", error.what());
  return 2;
}
