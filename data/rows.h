#pragma once
// How sequences are cut into windows, and how those fill the rows of a batch.

#include <cstdint>
#include <span>
#include <vector>

namespace fusel::data {

/// The tokens [first, first + count) of a sequence.
struct Span {
  std::int64_t first = 0, count = 0;
};

/// The part of a sequence that a model reads at once: `start`, `question` and `text`, end to end.
struct Window {
  std::int64_t sequence = 0;
  Span text{};
  // Only the later windows of a sequence that is cut have the rest, in which no token counts.
  std::int64_t overlap = 0;  ///< the first tokens of `text`, which an earlier window has taught
  Span start{};              ///< all before the sequence's first counted token
  Span question{};  ///< the uncounted tokens that lead up to the turn in which `text` begins

  /// The last token is only a label.
  std::int64_t positions() const { return start.count + question.count + text.count - 1; }
};

struct Windows {
  std::vector<Window> windows{};
  /// Whether some counted tokens are in no window, as their prompt leaves no room for them.
  bool left_out = false;
};

/// Covers each counted token once, with windows of up to `seq_len` positions that end in a counted
/// token. `counted` has an entry for each token, and the first is false.
Windows cut_into_windows(std::int64_t sequence, const std::vector<bool>& counted,
                         std::int64_t seq_len);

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
  std::int64_t windows() const { return std::ssize(windows_); }
  std::span<const Window> operator[](std::int64_t row) const;
  /// The rows in a new order on each pass, without end. The result depends on the arguments alone.
  std::span<const Window> shuffled(std::int64_t number, std::uint64_t seed);

  /// The positions that each row's windows fill, and their sum.
  std::vector<std::int64_t> lengths() const;
  std::int64_t positions() const;

 private:
  std::vector<Window> windows_;
  std::vector<std::int64_t> ends_, order_;
  std::pair<std::int64_t, std::uint64_t> pass_and_seed_{-1, 0};
};

}  // namespace fusel::data
