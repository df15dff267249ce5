#pragma once
// All that a run needs to go on, or to be exported. docs/formats.md has the layout.

#include <fusel/io/detail/archive.h>

#include "commands.h"

namespace distill {

inline const std::string checkpoint_name = "checkpoint.safetensors";

/// How a run was set up.
struct Recipe {
  Json flags{};   // FlagTable::values()
  Json hashes{};  // of "--student", "--teacher" and "--tokens or --cache"; "" where there is none
  std::string command{};  // FlagTable::command_hash() of the command that began it
  Int step_rows = 0;      // over all ranks
  std::string config{};   // the student's
  /// The `loss` before the first step, and what it was `scored_on`. It may be null.
  Json start{};
};

struct Checkpoint {
  /// Reads any version, and verifies its checksum.
  static Checkpoint load(const fs::path& path);
  /// Whether a file claims to be a checkpoint, however damaged it is further on.
  static bool is_one(const fs::path& path);

  /// Writes the current version. The caller commits the file.
  void write(OutputFile& file) const;

  /// These two convert between an optimizer's state, which is by position, and the file's.
  /// `positions` lists the optimizer's parameters in its own order.
  void take_state(const nn::Optimizer& from, const nn::NamedTensors& positions);
  void give_state(nn::Optimizer& to, const nn::NamedTensors& positions) const;

  Int steps() const { return recipe.flags.at("--steps"); }

  Int step = 0;
  Recipe recipe{};
  StateDict model{}, optimizer{};
  StateDict loss{};  // These parameters are trained, but are no part of the student.
  Files files{};     // The student is saved with these.
};

}  // namespace distill
