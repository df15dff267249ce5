#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace fusel {

/// Lets a function draw the same random numbers twice. It notes where in the generator's stream
/// each of the thread's draws was, since other threads may draw in between.
class Draws {
 public:
  /// The first call notes the draws of `work`. Later ones repeat those, and leave the generator
  /// alone.
  void run(const std::function<void()>& work);

  /// The position from which this thread is to take `count` numbers.
  static std::uint64_t take(std::uint64_t count);

 private:
  std::vector<std::uint64_t> positions_;
  std::size_t next_ = 0;
};

}  // namespace fusel
