#pragma once

#include <fusel/data/windows.h>

#include <span>

namespace fusel::data {

/// The windows that make each row of a batch.
class Rows {
 public:
  Rows() = default;
  /// One window a row.
  explicit Rows(std::vector<Window> windows);
  /// Fills one row after another with the longest windows that fit, which cuts none and leaves
  /// little padding. No window may be longer than `capacity`.
  Rows(const std::vector<Window>& windows, std::int64_t capacity);

  std::int64_t size() const { return std::ssize(ends_); }
  std::span<const Window> operator[](std::int64_t row) const;
  /// The rows in a new order on each pass, without end. The result depends on the arguments alone.
  std::span<const Window> shuffled(std::int64_t number, std::uint64_t seed);

  /// The positions that a row's windows fill.
  std::int64_t length(std::int64_t row) const;
  /// Those of all rows.
  std::int64_t positions() const;

 private:
  std::vector<Window> windows_;
  std::vector<std::int64_t> ends_, order_;
  std::pair<std::int64_t, std::uint64_t> pass_and_seed_{-1, 0};
};

}  // namespace fusel::data
