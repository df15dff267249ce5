#pragma once
// All that a run needs to go on, or to be exported. docs/formats.md has the layout.

#include <fusel/io/detail/archive.h>

#include "commands.h"

namespace distill {

inline const std::string checkpoint_name = "checkpoint.safetensors";

struct Checkpoint {
  static constexpr int current_version = 2;

  /// Reads any version, and verifies its checksum.
  static Checkpoint load(const fs::path& path);
  /// Whether a file claims to be a checkpoint, however damaged it is further on.
  static bool is_one(const fs::path& path);

  /// Writes the current version. The caller commits the file.
  void write(OutputFile& file) const;

  /// These two convert between an optimizer's state, which is by position, and the file's.
  /// `positions` lists the optimizer's parameters in its own order.
  void take_state(const nn::Optimizer& from, const nn::NamedTensors& positions);
  void give_state(nn::Optimizer& to, const nn::NamedTensors& positions,
                  const nn::Module& student) const;

  std::string student_config() const { return recipe.at("student config"); }

  int version = current_version;
  /// The version that the run began with decides how it trains, so that it resumes as it began.
  int began_with = current_version;
  Int step = 0;
  Json recipe{};  // These settings decide the weights, so a run resumes only with the same.
  /// The lowest held-out `nll` so far, with its `step` and what it was `scored_on`, or null.
  Json best{};
  StateDict model{}, optimizer{};
  StateDict loss{};  // These parameters are trained, but are no part of the student.
  Files files{};     // The student is saved with these.
};

}  // namespace distill
