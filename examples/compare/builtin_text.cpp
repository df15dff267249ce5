// The demo's own text is a made-up language, drawn from a fixed seed. It is long enough that the
// teacher does not learn it by heart, and it is the same in every build.

#include "corpus.h"

#include <cmath>
#include <random>

namespace compare {
namespace {

constexpr std::uint64_t parts_of_speech = 48, words_in_part = 600, length = 2'000'000;

/// One of `count` ranks by Zipf's law: rank r comes with a probability of about 1 / (r + 1).
std::uint64_t zipf(std::uint64_t bits, std::uint64_t count) {
  const double uniform = static_cast<double>(bits >> 11) * 0x1p-53;
  return static_cast<std::uint64_t>(std::pow(static_cast<double>(count + 1), uniform)) - 1;
}

void spell(std::uint64_t word, std::string& text) {
  constexpr std::string_view consonants = "bdfgklmnprstvz", vowels = "aeiou";
  for (++word; word > 0; word /= consonants.size() * vowels.size()) {
    text += consonants[word % consonants.size()];
    text += vowels[word / consonants.size() % vowels.size()];
  }
  text += ' ';
}

}  // namespace

/// Word w is of the part of speech w % 48. The next word is either one of a few that go with the
/// last word, or any word of a part that goes with the parts of the last two.
std::string builtin_text() {
  std::mt19937_64 random(0);
  const auto any_word_of = [&](std::uint64_t part) {
    return part + parts_of_speech * zipf(random(), words_in_part);
  };
  constexpr std::uint64_t choices = 6;
  std::vector<std::uint64_t> companions(parts_of_speech * words_in_part * choices);
  for (std::uint64_t& word : companions) word = any_word_of(random() % parts_of_speech);
  std::vector<std::uint64_t> next_parts(parts_of_speech * choices);
  for (std::uint64_t& part : next_parts) part = random() % parts_of_speech;

  std::string text;
  for (std::uint64_t i = 0, before = 0, last = 0; i < length; ++i) {
    const std::uint64_t rule = random() % 10, choice = zipf(random(), choices);
    const std::uint64_t part = (rule < 8 ? last : before) % parts_of_speech;
    before = last;
    last = rule < 3 ? companions[last * choices + choice]
                    : any_word_of(next_parts[part * choices + choice]);
    spell(last, text);
  }
  return text;
}

}  // namespace compare
