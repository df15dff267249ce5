#pragma once
// From a text file to word ids.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace compare {

/// The text as UTF-8. The file may be UTF-8, UTF-16 or Windows-1252, with or without a byte-order
/// mark, and at most 256 MiB. Throws if it is missing or binary.
std::string read_text(const std::string& path);

/// Two million words of a made-up language.
std::string builtin_text();

struct Corpus {
  std::vector<std::int64_t> train{}, held_out{};  // the first nine tenths, and the last
  std::int64_t vocab = 0;                         // id 0 stands for every word left out
};

/// Cuts a text into words and punctuation marks, and numbers the commonest of the training part.
/// Throws, naming `source`, if there are too few to learn from with this `context`.
Corpus make_corpus(std::string_view text, const std::string& source, std::int64_t most_words,
                   std::int64_t context);

}  // namespace compare
