// fusel-distill: from a published model and your own tokens to a smaller model. Its commands are
// flags over the library's module `train`.

#include "command.h"

#include <fmt/ranges.h>

#include <thread>

namespace {

/// Shows a flag with its kind of value and its default. A range shows only when it is broken.
struct Help : CLI::Formatter {
  std::string make_option_opts(const CLI::Option* option) const override {
    if (option->get_expected_min() == 0) return "";
    std::string type = option->get_type_name();
    type = type.ends_with('}') ? type.substr(type.find('{')) : type.substr(0, type.find(':'));
    return ' ' + type + (option->get_expected_max() > 1 ? " ..." : "");
  }
  std::string make_option_desc(const CLI::Option* option) const override {
    const std::string usual = option->get_expected_min() > 0 ? option->get_default_str() : "";
    if (option->get_required()) return option->get_description() + " (required)";
    return option->get_description() + (usual.empty() ? "" : " (default: " + usual + ')');
  }
};

}  // namespace

int main(int argc, char** argv) try {
  using namespace distill;
  training::turn_signals_into_errors();
  CLI::App app("Distils a language model into a smaller one that transformers loads.",
               "fusel-distill");
  app.require_subcommand(1)->formatter(std::make_shared<Help>());
  app.set_version_flag(
      "--version", [] { return "fusel-distill " FUSEL_VERSION "\n" + training::describe_build(); });
  Commands commands;
  for (const auto add : {add_cache_commands, add_train_command, add_model_commands})
    add(app, commands);
  std::vector<std::string> names;
  for (const auto& command : commands) names.push_back(command->app.get_name());
  flags::parse_strictly(app);

  // Ranks that have not agreed on an error often all have it. So all but the first pause, in which
  // time it can say the error and exit, and the launcher end them.
  const auto job = dist::Job::from_environment();
  const std::chrono::seconds pause(job.rank != 0 ? 5 : 0);
  try {
    const std::string word = argc > 1 ? argv[1] : "-";
    if (!word.starts_with('-') && std::ranges::count(names, word) == 0) {
      throw Error(fmt::format("there is no command {:.60}; the commands are {}", to_text(word),
                              fmt::join(names, ", ")));
    }
    app.parse(argc, argv);
    Command& chosen = **std::ranges::find_if(commands, [](auto& c) { return c->app.parsed(); });
    const int status = chosen.start(fmt::format("{}", fmt::join(argv + 1, argv + argc, "\n")));
    if (status == 0) flags::flush_output();
    return status;
  } catch (const dist::RankFailed&) {
    return 1;
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0 && job.rank != 0) return 0;
    std::this_thread::sleep_for(pause);
    return app.exit(error);
  } catch (const std::exception& error) {
    if (job.size == 1) throw;
    std::this_thread::sleep_for(pause);
    std::fprintf(stderr, "fusel-distill: rank %d: %s\n", job.rank, error.what());
    std::_Exit(1);  // The others do not know of it, so it must not wait for them.
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "fusel-distill: %s\n", error.what());
  return 1;
}
