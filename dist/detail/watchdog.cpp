#include <fusel/dist/detail/watchdog.h>
#include <fusel/tensor/detail/fail.h>

#include <condition_variable>
#include <cstdio>
#include <cstdlib>

namespace fusel::dist {
namespace {

constexpr std::chrono::milliseconds period(100);

std::string waited(const char* who, std::chrono::duration<double> timeout) {
  return fmt::format(
      "{} has waited {} s for the other ranks; one has died or is stuck, or the timeout is too "
      "short",
      who, timeout.count());
}

/// A thread that asks `check` in every period, and ends the process if that gives a cause.
std::jthread keep_checking(int rank, std::function<std::string()> check) {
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

}  // namespace

Watchdog::Watchdog(int rank, Device device, std::chrono::duration<double> timeout)
    : device_(device), timeout_(timeout) {
  looker_ = keep_checking(rank, [this] {
    const std::scoped_lock lock(mutex_);
    periods_since_look_ = 0;
    return look();
  });
  // This counts periods and reads no clock, so a job that was suspended is not taken for stuck.
  timer_ = keep_checking(rank, [this]() -> std::string {
    if (++periods_since_look_ * period < timeout_ + 10 * period) return {};
    return waited("the GPU's driver", timeout_) + "; or the driver itself has hung";
  });
}

std::string Watchdog::look() try {
  const auto has_ended = [](const Call& call) { return call.end && call.end->done(); };
  while (!calls_.empty() && has_ended(calls_.front())) calls_.pop_front();
  if (calls_.empty()) return {};
  const Call& oldest = calls_.front();
  if (std::chrono::steady_clock::now() - oldest.began > timeout_)
    return waited(oldest.name, timeout_);
  return failure_ ? failure_() : "";
} catch (const Error& error) {
  return error.what();
}

void Watchdog::watch_host(const char* name, const std::function<void()>& work) {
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

void Watchdog::watch(const char* name, const std::function<void()>& work) {
  watch_host(name, work);
  if (device_.is_cpu()) return;
  Call queued{.name = name, .end = Event(current_stream(device_))};
  const std::scoped_lock lock(mutex_);
  calls_.push_back(std::move(queued));
}

void Watchdog::poll(std::function<std::string()> failure) {
  const std::scoped_lock lock(mutex_);
  failure_ = std::move(failure);
}

}  // namespace fusel::dist
