#pragma once
// How a sequence that is longer than a row is cut.

#include <cstdint>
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

}  // namespace fusel::data
