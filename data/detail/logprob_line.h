#pragma once
// One line of top log-probabilities, and what each producer's reader makes of it.

#include <fusel/io/detail/json.h>

#include <algorithm>
#include <optional>

namespace fusel::data {

struct Slot {
  std::int32_t id;
  float logprob;
};

/// What a teacher says of one token: the likeliest ids for its place. It is empty for nothing.
using Entry = std::vector<Slot>;

/// Parses a line into a tree that has only the fields that some producer's reader knows. Each entry
/// is packed as soon as it is complete, since as a tree it would take fifty times the memory.
Json parse_line(std::string_view text);

/// These read a list of a parsed line, and give an empty one if it is missing or null.
std::vector<std::int32_t> ids_in(const Json& object, const char* key);
std::vector<Entry> entries_in(const Json& object, const char* key);

std::int32_t id_of(const Json& id);
/// A null, which is how both servers' JSON writers spell -inf, and vLLM's -9999 are impossible.
void add_slot(Entry& entry, std::int32_t id, const Json& logprob);

/// Some tokens, with entries for the last of them.
struct Scored {
  std::vector<std::int32_t> tokens{};
  std::vector<Entry> entries{};

  Int taught() const { return std::ranges::count_if(entries, std::not_fn(std::ranges::empty)); }
};

struct Sample {
  Scored prompt{}, generated{};
  /// That of the generated entries, unless the line does not tell. A prompt's are always at 1.
  std::optional<double> temperature = 1;
  bool renormalized = false;
};

/// Finds out which producer has written the line, and gives its samples.
std::vector<Sample> read_samples(const Json& line, bool keep_generated);

}  // namespace fusel::data
