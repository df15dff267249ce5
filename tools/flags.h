#pragma once
// The flags that the programs share.

#include <fusel/losses/losses.h>

#include <CLI/CLI.hpp>

namespace flags {

/// An option whose value is one of `choices`, by name.
template <class T>
void add_choice(CLI::App& app, const char* flag, T& value, std::vector<T> choices,
                const char* help) {
  std::vector<std::string> names(choices.size());
  std::ranges::transform(choices, names.begin(), [](T choice) { return to_string(choice); });
  const auto choose = [=, &value](const std::string& name) {
    value = choices[std::ranges::find(names, name) - names.begin()];
  };
  app.add_option_function<std::string>(flag, choose, help)
      ->check(CLI::IsMember(names))
      ->default_str(to_string(value));
}

inline void add_device(CLI::App& app, std::string& name) {
  app.add_option("--device", name, "Default: cuda if there is a GPU")
      ->check(CLI::IsMember({"cpu", "cuda"}));
}

inline fusel::Device device_named(const std::string& name) {
  using fusel::Device;
  return name.empty() ? Device::best() : name == "cuda" ? Device::cuda() : Device::cpu();
}

inline void add_objective(CLI::App& app, fusel::LossOptions& objective, fusel::Tail& tail) {
  using fusel::Divergence, fusel::Tail;
  add_choice(
      app, "--divergence", objective.divergence,
      {Divergence::cross_entropy, Divergence::forward_kl, Divergence::reverse_kl, Divergence::jsd},
      "The soft term");
  app.add_option("--beta", objective.beta, "The teacher's share of jsd's mixture")
      ->capture_default_str();
  app.add_option("--temperature", objective.temperature, "Of the soft term")->capture_default_str();
  app.add_option("--soft-weight", objective.soft_weight, "Of the soft term")->capture_default_str();
  app.add_option("--hard-weight", objective.hard_weight, "Of the cross-entropy on the next token")
      ->capture_default_str();
  add_choice(app, "--tail", tail,
             {Tail::bucket, Tail::drop, Tail::renormalize_teacher, Tail::renormalize_both},
             "What a top-k loss does about the other ids");
}

}  // namespace flags
