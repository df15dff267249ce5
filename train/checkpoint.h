#pragma once

#include <fusel/io/safetensors.h>

#include <optional>

namespace fusel::training {

/// By a name that a message can use. An empty hash says that there was no such input.
using Hashes = std::map<std::string, std::string>;

/// All that a run needs to go on, or to be exported. docs/formats.md has the layout.
struct Checkpoint {
  /// Reads any version, from a file or a run's folder, and verifies its checksum.
  static Checkpoint load(const std::filesystem::path& path);

  /// Throws if one of these differs from that of the run.
  void require_same(const Hashes& now) const;

  std::int64_t step = 0, steps = 0;  ///< those taken, and all that the run is to take
  StateDict model{}, optimizer{}, auxiliary{};
  Tensor rng{};  ///< get_rng_state() of each rank, or one if they are all equal

  std::string config{};  ///< a Decoder's
  Files files{};         ///< of its tokenizer
  // These are as in RunOptions.
  Hashes hashes{};
  std::string recipe{}, command{};
  /// The loss before the first step, and what it was scored on.
  std::optional<double> first_loss{};
  std::string scored_on{};
};

}  // namespace fusel::training
