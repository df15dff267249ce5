#pragma once

#include <fusel/train/detail/common.h>

#include <unistd.h>

namespace fusel::training {

/// Writes to stderr, on the first rank alone. Nothing is worth stopping for if that fails.
template <class... Args>
void say(fmt::format_string<Args...> message, Args&&... args) {
  if (dist::Job::from_environment().rank != 0) return;
  std::fputs(fmt::format(message, std::forward<Args>(args)...).c_str(), stderr);
}

/// One line on stderr, redrawn on a terminal and otherwise repeated every ten seconds.
class Progress {
 public:
  /// `done` of the `total` were finished before this run. A total of 0 is unknown.
  Progress(Int done, Int total) : first_(done), total_(total) {}
  ~Progress() { end_line(); }

  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

  void show(Int done, const std::string& text) {
    const double now = seconds();
    if (done != total_ && now < next_) return;
    next_ = now + (terminal_ ? 0.2 : 10);
    const auto left = static_cast<Int>(now * static_cast<double>(total_ - done) /
                                       static_cast<double>(done - first_));
    const std::string remaining =
        done < total_ ? fmt::format(", {}:{:02}:{:02} left", left / 3600, left / 60 % 60, left % 60)
                      : "";
    say("{}{}{}{}", terminal_ ? "\r" : "", text, remaining, terminal_ ? "\x1b[K" : "\n");
    open_ = terminal_;
  }

  void end_line() {
    if (open_) say("\n");
    open_ = false;
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
  Int first_, total_;
  double next_ = 0;
  bool terminal_ = isatty(STDERR_FILENO) != 0, open_ = false;
};

}  // namespace fusel::training
