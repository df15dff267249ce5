#include <fusel/data/windows.h>
#include <fusel/tensor/detail/fail.h>

#include <algorithm>

namespace fusel::data {

Windows cut_into_windows(Int sequence, const std::vector<bool>& counted, Int seq_len) {
  const Int size = std::ssize(counted), capacity = seq_len + 1;
  const auto next = [&](bool value, Int from) {
    return std::find(counted.begin() + from, counted.end(), value) - counted.begin();
  };
  // Where the run of equal flags that ends just before `end` begins.
  const auto run_before = [&](Int end) {
    return counted.rend() - std::find(counted.rend() - end, counted.rend(), !counted[end - 1]);
  };
  // What follows the last counted token changes no loss.
  const auto trimmed = [&](Int end) {
    end = std::min(end, size);
    return counted[end - 1] ? end : run_before(end);
  };

  Windows found;
  const Int start = next(true, 0);
  if (start == size) return found;
  Int done = start < capacity ? trimmed(capacity) : 0;
  if (done > 0) found.windows.push_back({sequence, {0, done}});

  for (Int turn = start; turn < size; turn = next(true, next(false, turn))) {
    const Int asked = turn == start ? turn : run_before(turn), turn_end = next(false, turn);
    const Int room = capacity - start - (turn - asked);
    // With less room than this, nearly all the work would go into reading the prompt again.
    if (room < std::max<Int>(2, seq_len / 8)) {
      found.left_out |= done < turn_end;
      continue;
    }
    while (done < turn_end) {
      // Half the room goes to new tokens, or more if the turn so far is shorter than the other
      // half.
      const Int fresh = std::max(done, turn);
      done = trimmed(fresh + room - std::min(room / 2, fresh - turn));
      Int first = done - room;
      const bool reaches_question = first <= turn;
      if (reaches_question) first = std::max(start, first - (turn - asked));
      found.windows.push_back({.sequence = sequence,
                               .text = {first, done - first},
                               .overlap = fresh - first,
                               .start = {0, start},
                               .question = {asked, reaches_question ? 0 : turn - asked}});
    }
  }
  return found;
}

}  // namespace fusel::data
