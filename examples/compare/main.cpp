// fusel-compare: distils one student five ways, and checks that the ways which must agree do.

#include "flags.h"
#include "report.h"

#include <CLI/CLI.hpp>
#include <fmt/core.h>

#include <cstring>
#include <filesystem>
#include <fstream>

extern const char* const builtin_text;

namespace {

using namespace fusel;
using namespace flags;

struct Arguments {
  std::optional<std::string> text, json;
  std::string device;
  std::int64_t vocab = 0;
  compare::Settings settings;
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
  app.add_option("--text", args.text, "The text to learn (default: the project's own sources)")
      ->type_name("FILE");
  app.add_option("--json", args.json, "Also write the results, with every step's loss")
      ->type_name("FILE");
  add_device(app, args.device);
  add_choice(app, "--dtype", s.dtype, {DType::f32, DType::bf16, DType::f64}, "Of both models");
  number("--seed", s.seed, "Of the initial weights and the batches");
  number("--lr", s.lr, "AdamW's learning rate, which falls linearly to 0");

  size("--steps", s.steps, 1, 10'000'000, "Of each student (default 150)");
  size("--teacher-steps", s.teacher_steps, 1, 10'000'000,
       "Default: up to 5 times --steps, and about 2 passes over the text");
  size("--batch", s.batch, 1, 1 << 20, "Rows a step (default 512 on the CPU, 8192 on a GPU)");
  size("--vocab", args.vocab, 2, 1 << 24, "The most words to keep (default 4096; 65536 on a GPU)");
  size("--context", s.context, 1, 1024, "Words that a prediction sees (default 3)");
  size("--width", s.width, 1, 1 << 16, "Of the student (default 32; 128 on a GPU)");
  size("--teacher-width", s.teacher_width, 1, 1 << 16, "Default: 4 times --width");
  size("--chunk-rows", s.objective.chunk_rows, 1, 1 << 20, "Default: the library chooses");

  add_objective(app, s.objective, s.tail);
  size("--top-k", s.top_k, 1, max_top_k, "The teacher's ids that the top-k ways keep (default 32)");
}

void default_to(std::int64_t& value, std::int64_t usual) {
  if (value == 0) value = usual;
}

void write(const std::string& path, const std::string& content, std::ios::openmode mode) {
  std::ofstream file(path, mode);
  file << content;
  file.close();
  if (!file)
    throw std::runtime_error(fmt::format("{}: cannot write: {}", path, std::strerror(errno)));
}

/// Finds out before the training, and leaves the path as it was.
void require_writable(const Arguments& args, const std::string& path) {
  std::error_code absent;
  if (args.text && std::filesystem::equivalent(path, *args.text, absent)) {
    throw std::runtime_error(fmt::format("{}: --json would overwrite the text", path));
  }
  const bool existed = std::filesystem::exists(path, absent);
  write(path, "", std::ios::app);
  if (!existed) std::filesystem::remove(path, absent);
}

bool run(Arguments args) {
  compare::Settings& s = args.settings;
  s.device = device_named(args.device);
  const bool gpu = s.device.is_cuda();
  default_to(args.vocab, gpu ? 65536 : 4096);
  const std::string source = args.text.value_or("the built-in text");
  const compare::Corpus corpus = compare::make_corpus(
      args.text ? compare::read_text(source) : builtin_text, source, args.vocab, s.context);
  if (args.json) require_writable(args, *args.json);

  default_to(s.steps, 150);
  default_to(s.batch, gpu ? 8192 : 512);
  default_to(s.width, gpu ? 128 : 32);
  default_to(s.teacher_width, 4 * s.width);
  // A teacher that goes over a small text many times learns it by heart, and has nothing to teach.
  default_to(s.teacher_steps, std::min(5 * s.steps, 2 * std::ssize(corpus.train) / s.batch + 30));

  fmt::print("{}: {} words to train on, {} held out, vocabulary {}\n", source, corpus.train.size(),
             corpus.held_out.size(), corpus.vocab);
  fmt::print("{}, {}: width {} from {}, {} steps of {} rows, {:g} × {} + {:g} × labels\n\n",
             s.device.name(), to_string(s.dtype), s.width, s.teacher_width, s.steps, s.batch,
             s.objective.soft_weight, to_string(s.objective.divergence), s.objective.hard_weight);
  std::fflush(stdout);
  const compare::Report report(source, corpus, s, compare::train_all(corpus, s));
  fmt::print("\n{}", report.table());
  if (args.json) write(*args.json, report.json(), std::ios::trunc);
  return report.agreed();
}

}  // namespace

int main(int argc, char** argv) try {
  CLI::App app("Distils one student five ways, and checks that the ways which must agree do.",
               "fusel-compare");
  Arguments args;
  describe(app, args);
  CLI11_PARSE(app, argc, argv);
  return run(std::move(args)) ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "fusel-compare: %s\n", error.what());
  return 2;
}
