#pragma once
// The trainer is the top of the library, and its files use most of the rest.

#include <fusel/fusel.h>
#include <fusel/io/detail/archive.h>
#include <fusel/io/detail/json.h>

#include <unistd.h>

namespace fusel::training {

namespace fs = std::filesystem;

/// A default step or batch has this many tokens on each rank.
inline constexpr Int default_step_tokens = 16384;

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
    // The first piece of work includes the warm-up, and would promise hours for a job of seconds.
    const std::string remaining =
        done > first_ + 1 && done < total_
            ? fmt::format(", {}:{:02}:{:02} left", left / 3600, left / 60 % 60, left % 60)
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

/// Runs `work`, and adds the flags that help to an OutOfMemory.
template <class Work>
auto with_memory_advice(Work work,
                        const char* advice = "a smaller --batch or --seq-len takes less") {
  try {
    return work();
  } catch (const OutOfMemory& error) {
    fail<OutOfMemory>("{}; {}", error.what(), advice);
  }
}

inline bool is_finite(const Tensor& x) { return std::isfinite(sum(x.detach() * 0).item<double>()); }

/// Adds up the terms of several batches on the device.
struct TermSums {
  void add(const Terms& terms) {
    StateDict all = terms.logged;
    all["loss"] = terms.loss;
    const std::vector<std::string> earlier = std::exchange(names, {});
    std::vector<Tensor> numbers;
    for (const auto& [name, x] : all) {
      if (!x.defined() || x.numel() != 1) fail("the loss's term {} is not one number", name);
      names.push_back(name);
      numbers.push_back(reshape(x.detach(), {1}).to(DType::f64).to(terms.loss.device()));
    }
    if (values.defined() && names != earlier)
      fail("the loss has other terms than in the last batch");
    values = values.defined() ? values + cat(numbers) : cat(numbers);
  }

  /// `numbers` are in the order of `values`.
  std::map<std::string, double> named(std::span<const double> numbers) const {
    std::map<std::string, double> all;
    for (const std::string& name : names) all.emplace(name, numbers[all.size()]);
    return all;
  }

  std::vector<std::string> names{};
  Tensor values{};  // [terms], in f64
};

}  // namespace fusel::training
