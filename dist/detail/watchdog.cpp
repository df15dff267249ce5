#include <fusel/dist/detail/watchdog.h>
#include <fusel/tensor/detail/fail.h>

#include <cstdio>
#include <cstdlib>

namespace fusel::dist {

Watchdog::Watchdog(int rank, Device device, std::chrono::duration<double> timeout)
    : device_(device), timeout_(timeout), thread_([this, rank](const std::stop_token& stop) {
        std::unique_lock lock(mutex_);
        while (!stop.stop_requested()) {
          if (const std::string cause = look(); !cause.empty()) {
            std::fprintf(stderr, "fusel: rank %d: %s\n", rank, cause.c_str());
            std::_Exit(1);
          }
          stopped_.wait_for(lock, stop, std::chrono::milliseconds(100), [] { return false; });
        }
      }) {}

std::string Watchdog::look() try {
  const auto has_ended = [](const Call& call) { return call.end && call.end->done(); };
  while (!calls_.empty() && has_ended(calls_.front())) calls_.pop_front();
  if (calls_.empty()) return {};
  const Call& oldest = calls_.front();
  if (std::chrono::steady_clock::now() - oldest.began > timeout_) {
    return fmt::format(
        "{} has waited {} s for the other ranks; one has died or is stuck, or the timeout is too "
        "short",
        oldest.name, timeout_.count());
  }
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
