#pragma once

#include <fusel/tensor/stream.h>

#include <atomic>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <thread>

namespace fusel::dist {

/// Ends the process when a collective fails or takes too long. Throwing is no choice, as the
/// thread that made the call may be stuck in MPI, in NCCL, or in any wait for the GPU.
class Watchdog {
 public:
  Watchdog(int rank, Device device, std::chrono::duration<double> timeout);

  /// Runs `work`, which is over once the current stream has caught up with it.
  void watch(const char* name, const std::function<void()>& work);
  /// The same for work that is over when it returns.
  void watch_host(const char* name, const std::function<void()>& work);
  /// `failure` is asked from now on, while a call is open. It gives a cause, or an empty string.
  void poll(std::function<std::string()> failure);

 private:
  struct Call {
    const char* name;
    std::chrono::steady_clock::time_point began = std::chrono::steady_clock::now();
    std::optional<Event> end{};
  };

  /// Says why the process must end, if it must.
  std::string look();

  Device device_;
  std::chrono::duration<double> timeout_;
  std::mutex mutex_;
  std::list<Call> calls_;
  std::function<std::string()> failure_;
  std::atomic<std::int64_t> periods_since_look_ = 0;
  // A look asks the driver, whose lock a stuck call may hold. So a second thread times the first.
  std::jthread looker_, timer_;
};

}  // namespace fusel::dist
