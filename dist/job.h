#pragma once

#include <fusel/tensor/device.h>

#include <cstdint>

namespace fusel::dist {

enum class Launcher : std::uint8_t { none, torchrun, mpirun, srun };

/// This process's place among those that a launcher has started.
struct Job {
  /// Reads the variables of torchrun, mpirun or srun, in that order. So RANK=0 WORLD_SIZE=1 makes a
  /// process run alone under any launcher.
  static Job from_environment();

  /// The GPU of the local rank, or the CPU if there is none.
  Device device() const;

  Launcher launcher = Launcher::none;
  int rank = 0, size = 1;
  int local_rank = 0;     ///< among the ranks of this machine
  bool is_local = false;  ///< whether the launcher says that all ranks are on this machine
};

}  // namespace fusel::dist
