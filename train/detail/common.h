#pragma once
// The trainer is the top of the library, and its files use most of the rest.

#include <fusel/fusel.h>
#include <fusel/io/detail/archive.h>
#include <fusel/io/detail/json.h>

namespace fusel::training {

namespace fs = std::filesystem;

/// A default step or batch has this many tokens on each rank.
inline constexpr Int default_step_tokens = 16384;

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
class TermSums {
 public:
  void add(const Terms& terms);
  /// They are in the order of `values`.
  std::map<std::string, double> named(std::span<const double> numbers) const;

  Tensor values;  // [terms], in f64

 private:
  std::vector<std::string> names_;
};

}  // namespace fusel::training
