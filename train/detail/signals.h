#pragma once

#include <atomic>
#include <chrono>
#include <csignal>
#include <map>
#include <thread>

namespace fusel::training {

/// While this lives, a signal that would end the process only asks for a stop, so that a run can
/// save first. A second Ctrl-C still ends it at once.
///
/// A launcher kills its ranks soon after it has signalled them: mpirun after a second, and torchrun
/// after 30. If the save takes longer, the launcher is paused until it is done.
class StopRequest {
 public:
  StopRequest();
  ~StopRequest();

  /// Call this before each step.
  bool check();
  /// Says that all ranks are alive and saving. Without this, the launcher goes on after the time of
  /// two steps, since it may have signalled because a rank is dead.
  void all_ranks_stop() { all_ranks_stop_ = true; }

 private:
  using Clock = std::chrono::steady_clock;
  void hold_launcher(const std::stop_token& stop, Clock::duration patience) const;

  Clock::time_point last_check_ = Clock::now();
  std::atomic<Clock::duration> longest_step_{};
  std::atomic<bool> all_ranks_stop_ = false;
  std::map<int, struct sigaction> earlier_;
  std::jthread holder_;
};

}  // namespace fusel::training
