#pragma once
// The flags that the programs share.

#include <fusel/losses/losses.h>

#include <CLI/CLI.hpp>
#include <fmt/core.h>

#include <cstring>

namespace flags {

/// An option whose value is one of `choices`, by name.
template <class T>
CLI::Option* add_choice(CLI::App& app, const char* flag, T& value, std::vector<T> choices,
                        const char* help) {
  std::vector<std::string> names(choices.size());
  std::ranges::transform(choices, names.begin(), [](T choice) { return to_string(choice); });
  const auto choose = [=, &value](const std::string& name) {
    value = choices[std::ranges::find(names, name) - names.begin()];
  };
  return app.add_option_function<std::string>(flag, choose, help)
      ->check(CLI::IsMember(names))
      ->default_str(to_string(value));
}

inline void add_device(CLI::App& app, std::string& name) {
  app.add_option("--device", name, "The device (default: the first usable GPU, or else the CPU)")
      ->check(CLI::IsMember({"cpu", "cuda"}));
}

inline fusel::Device device_named(const std::string& name) {
  using fusel::Device;
  if (name == "cpu") return Device::cpu();
  // If no GPU is usable, cuda() throws and says why.
  return name == "cuda" && Device::best().is_cpu() ? Device::cuda() : Device::best();
}

/// Names a device, and says why any GPU was passed over. Asking for the CPU leaves CUDA alone.
inline std::string describe(fusel::Device device, const std::string& asked) {
  std::string text =
      device.is_cpu() ? "CPU" : fmt::format("{} ({})", device.name(), to_string(device));
  if (asked == "cpu") return text;
  for (const std::string& reason : fusel::unusable_gpus())
    text += "; a GPU was passed over: " + reason;
  return text;
}

/// `added` is called with each option and its field.
void add_objective(CLI::App& app, fusel::LossOptions& o, fusel::Tail& tail, const auto& added) {
  const auto number = [&](const char* flag, double& field, const char* help) {
    added(app.add_option(flag, field, help)->capture_default_str(), field);
  };
  added(add_choice(app, "--divergence", o.divergence, fusel::all_divergences(),
                   "The divergence from the teacher, which is the soft term"),
        o.divergence);
  number("--beta", o.beta, "The teacher's share of the mixture, in jsd and the skew KLs");
  number("--temperature", o.temperature, "Divides the logits in the soft term");
  number("--soft-weight", o.soft_weight, "The weight of the soft term");
  number("--hard-weight", o.hard_weight,
         "The weight of the hard term, the cross-entropy on the next token");
  added(add_choice(app, "--tail", tail, fusel::all_tails(),
                   "What a top-k loss does about the other ids"),
        tail);
}

inline void require_a_term(const fusel::LossOptions& objective) {
  if (objective.soft_weight != 0 || objective.hard_weight != 0) return;
  throw fusel::Error("--soft-weight and --hard-weight are both 0, so there is nothing to learn");
}

/// Call this once all options are there. Left to itself, CLI11 takes an empty value, as from a
/// shell variable that is not set, for a missing one or for 0, and it reads 010 as octal.
inline void parse_strictly(CLI::App& app) {
  for (CLI::Option* option : app.get_options()) {
    if (option->get_items_expected_max() == 0) continue;
    const bool integer = option->get_type_name().find("INT") < 2;
    option->transform(CLI::Validator(
        [integer](std::string& text) {
          if (text.empty()) return "the value is empty";
          const std::size_t first = text.find_first_not_of("+- ");
          while (integer && first + 1 < text.size() && first != text.npos && text[first] == '0' &&
                 std::isdigit(static_cast<unsigned char>(text[first + 1])) != 0)
            text.erase(first, 1);
          return "";
        },
        ""));
  }
  for (CLI::App* command : app.get_subcommands(nullptr)) parse_strictly(*command);
}

/// A result that could not be written, as to a full disk, must not look like a success.
inline void flush_output() {
  if (std::fflush(stdout) == 0 && std::ferror(stdout) == 0) return;
  throw fusel::Error(fmt::format("standard output: {}", std::strerror(errno)));
}

}  // namespace flags
