#pragma once

#include <fusel/tensor/detail/fail.h>
#include <fusel/tensor/stream.h>

#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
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
  Watchdog(int rank, Device device, std::chrono::duration<double> timeout)
      : device_(device), timeout_(timeout) {
    looker_ = keep_checking(rank, [this] {
      const std::scoped_lock lock(mutex_);
      periods_since_look_ = 0;
      return look();
    });
    // This counts periods and reads no clock, so a job that was suspended is not taken for stuck.
    timer_ = keep_checking(rank, [this]() -> std::string {
      if (++periods_since_look_ * period < timeout_ + 10 * period) return {};
      return waited("the GPU's driver") + "; or the driver itself has hung";
    });
  }

  /// Runs `work`, which is over once the current stream has caught up with it.
  void watch(const char* name, const std::function<void()>& work) {
    watch_host(name, work);
    if (device_.is_cpu()) return;
    Call queued{.name = name, .end = Event(current_stream(device_))};
    const std::scoped_lock lock(mutex_);
    calls_.push_back(std::move(queued));
  }

  /// The same for work that is over when it returns.
  void watch_host(const char* name, const std::function<void()>& work) {
    const auto call = [&] {
      const std::scoped_lock lock(mutex_);
      return calls_.insert(calls_.end(), {name});
    }();
    const std::shared_ptr<void> erase(nullptr, [&](void*) {
      const std::scoped_lock lock(mutex_);
      calls_.erase(call);
    });
    work();
  }

  /// `failure` is asked from now on, while a call is open. It gives a cause, or an empty string.
  void poll(std::function<std::string()> failure) {
    const std::scoped_lock lock(mutex_);
    failure_ = std::move(failure);
  }

 private:
  static constexpr std::chrono::milliseconds period{100};

  struct Call {
    const char* name;
    std::chrono::steady_clock::time_point began = std::chrono::steady_clock::now();
    std::optional<Event> end{};
  };

  /// A thread that asks `check` in every period, and ends the process if that gives a cause.
  static std::jthread keep_checking(int rank, std::function<std::string()> check) {
    return std::jthread([rank, check = std::move(check)](const std::stop_token& stop) {
      std::mutex mutex;
      std::unique_lock lock(mutex);
      std::condition_variable_any stopped;
      while (!stopped.wait_for(lock, stop, period, [&] { return stop.stop_requested(); })) {
        if (const std::string cause = check(); !cause.empty()) {
          std::fprintf(stderr, "fusel: rank %d: %s\n", rank, cause.c_str());
          std::_Exit(1);
        }
      }
    });
  }

  /// Says why the process must end, if it must.
  std::string look() try {
    const auto has_ended = [](const Call& call) { return call.end && call.end->done(); };
    while (!calls_.empty() && has_ended(calls_.front())) calls_.pop_front();
    if (calls_.empty()) return {};
    const Call& oldest = calls_.front();
    if (std::chrono::steady_clock::now() - oldest.began > timeout_) return waited(oldest.name);
    return failure_ ? failure_() : "";
  } catch (const Error& error) {
    return error.what();
  }

  std::string waited(const char* who) const {
    return fmt::format(
        "{} has waited {} s for the other ranks; one has died or is stuck, or the timeout is too "
        "short",
        who, timeout_.count());
  }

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
