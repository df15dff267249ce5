#include <fusel/data/rows.h>
#include <fusel/tensor/detail/fail.h>

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <random>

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

Rows::Rows(std::vector<Window> windows) : windows_(std::move(windows)), ends_(windows_.size()) {
  std::iota(ends_.begin(), ends_.end(), 1);
}

Rows::Rows(const std::vector<Window>& windows, Int capacity) {
  std::multimap<Int, Window, std::greater<>> left;
  for (const Window& window : windows) {
    if (window.positions() > capacity)
      fail("Rows: a window of {} does not fit a row of {}", window.positions(), capacity);
    left.emplace(window.positions(), window);
  }
  while (!left.empty()) {
    for (Int room = capacity; !left.empty() && room >= left.rbegin()->first;) {
      const Int shortest = left.rbegin()->first;
      auto next = left.lower_bound(room);
      // Where lengths are alike, the longest would often leave a hole that no window fits.
      const Int hole = room - next->first;
      if (room < capacity && hole > 0 && hole < shortest && room >= 2 * shortest)
        next = left.lower_bound(room - shortest);
      room -= next->first;
      windows_.push_back(next->second);
      left.erase(next);
    }
    ends_.push_back(std::ssize(windows_));
  }
}

std::span<const Window> Rows::operator[](Int row) const {
  return {windows_.begin() + (row > 0 ? ends_.at(row - 1) : 0), windows_.begin() + ends_.at(row)};
}

std::span<const Window> Rows::shuffled(Int number, std::uint64_t seed) {
  if (number < 0 || size() == 0) fail("there is no row {} among {}", number, size());
  if (const Int pass = number / size(); pass_and_seed_ != std::pair{pass, seed}) {
    pass_and_seed_ = {pass, seed};
    order_.resize(size());
    std::iota(order_.begin(), order_.end(), 0);
    // The order of std::shuffle differs between standard libraries, and a resumed run's must not.
    std::mt19937_64 random(seed * 1000003 + pass);
    for (Int i = size() - 1; i > 0; --i) std::swap(order_[i], order_[random() % (i + 1)]);
  }
  return (*this)[order_[number % size()]];
}

std::vector<Int> Rows::lengths() const {
  std::vector<Int> all(size());
  for (Int row = 0; row < size(); ++row) {
    for (const Window& window : (*this)[row]) all[row] += window.positions();
  }
  return all;
}

Int Rows::positions() const {
  const std::vector<Int> all = lengths();
  return std::reduce(all.begin(), all.end());
}

}  // namespace fusel::data
