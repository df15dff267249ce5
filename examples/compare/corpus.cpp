#include "corpus.h"

#include <fmt/core.h>
#include <iconv.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cctype>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <stdexcept>
#include <unordered_map>

namespace compare {
namespace {

constexpr std::size_t most_bytes = std::size_t{256} << 20;

[[noreturn]] void refuse(const std::string& source, std::string_view cause) {
  throw std::runtime_error(fmt::format("{}: {}", source, cause));
}

std::string read_bytes(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string bytes;
  for (std::array<char, 1 << 16> block{}; file; bytes.append(block.data(), file.gcount())) {
    if (bytes.size() > most_bytes) refuse(path, "the file is larger than the limit of 256 MiB");
    file.read(block.data(), block.size());
  }
  if (!file.eof()) refuse(path, std::strerror(errno));
  return bytes;
}

/// Appends the UTF-8 of as much of `bytes` as is valid in `encoding`, and returns the rest.
std::string_view decode(std::string_view bytes, const char* encoding, std::string& text) {
  iconv_t converter = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<std::intptr_t>(converter) == -1) return bytes;
  char* in = const_cast<char*>(bytes.data());
  std::size_t left = bytes.size();
  for (bool full = true; full;) {
    std::array<char, 4096> block;
    char* out = block.data();
    std::size_t room = block.size();
    full =
        iconv(converter, &in, &left, &out, &room) == static_cast<std::size_t>(-1) && errno == E2BIG;
    text.append(block.data(), out);
  }
  iconv_close(converter);
  return {in, left};
}

/// UTF-16 starts with its mark, or with an ASCII character, half of which is a zero byte.
const char* wide_encoding(std::string_view bytes) {
  if (bytes.starts_with("\xff\xfe") || bytes.find('\0') == 1) return "UTF-16LE";
  return bytes.starts_with("\xfe\xff") || bytes.starts_with('\0') ? "UTF-16BE" : nullptr;
}

bool is_binary(std::string_view text) {
  const auto controls =
      std::ranges::count_if(text, [](unsigned char c) { return c < 32 && (c < '\t' || c > '\r'); });
  return text.find('\0') != std::string_view::npos || controls > std::ssize(text) / 50 + 1;
}

enum class Kind : std::uint8_t { space, letter, alone };

Kind kind_of(char32_t c) {
  if (c <= ' ' || c == 0x85 || c == 0xa0 || (c >= 0x2000 && c <= 0x200b) || c == 0x2028 ||
      c == 0x2029 || c == 0x202f || c == 0x3000 || c == 0xfeff) {
    return Kind::space;
  }
  if (c < 128)
    return std::isalnum(static_cast<int>(c)) != 0 || c == '_' ? Kind::letter : Kind::alone;
  // Punctuation, symbols, and the scripts that are written without spaces.
  const bool alone = c < 0xc0 || (c >= 0xe00 && c < 0xf00) || (c >= 0x2010 && c < 0xa000) ||
                     (c >= 0xff00 && c < 0x10000) || c >= 0x1f000;
  return alone ? Kind::alone : Kind::letter;
}

/// `text` is valid UTF-8.
std::vector<std::string_view> split_words(std::string_view text) {
  std::vector<std::string_view> words;
  Kind previous = Kind::space;
  for (std::size_t i = 0, size = 0; i < text.size(); i += size) {
    const auto lead = static_cast<unsigned char>(text[i]);
    size = std::max(1, std::countl_one(lead));
    char32_t c = size == 1 ? lead : lead & 0x7f >> size;
    for (const char next : text.substr(i + 1, size - 1)) c = c << 6 | (next & 0x3f);
    const Kind kind = kind_of(c);
    if (kind == Kind::letter && previous == Kind::letter) {
      words.back() = {words.back().data(), words.back().size() + size};
    } else if (kind != Kind::space) {
      words.push_back(text.substr(i, size));
    }
    previous = kind;
  }
  return words;
}

}  // namespace

std::string read_text(const std::string& path) {
  const std::string bytes = read_bytes(path);
  const char* binary = "this is a binary file, not text";
  std::string text;
  if (const char* wide = wide_encoding(bytes)) {
    if (decode(bytes, wide, text).size() > 3) refuse(path, binary);
  } else {
    if (is_binary(bytes)) refuse(path, binary);
    // A byte that is not UTF-8 is taken as Windows-1252, so files pasted together read well too.
    for (std::string_view rest = bytes; !(rest = decode(rest, "UTF-8", text)).empty();) {
      decode(rest.substr(0, 1), "WINDOWS-1252", text);
      rest.remove_prefix(1);
    }
  }
  if (is_binary(text)) refuse(path, binary);
  return text;
}

Corpus make_corpus(std::string_view text, const std::string& source, std::int64_t most_words,
                   std::int64_t context) {
  const std::vector<std::string_view> words = split_words(text);
  const std::int64_t needed = 20 * (context + 1), total = std::ssize(words);
  if (total == 0) refuse(source, "the text is empty");
  if (total < needed) {
    refuse(source,
           fmt::format("the text is too short: {} words, and {} are needed", total, needed));
  }
  const std::int64_t training = total - total / 10;

  std::unordered_map<std::string_view, std::int64_t> counts, ids;
  std::vector<std::string_view> ranked;
  for (std::int64_t i = 0; i < training; ++i) {
    if (counts[words[i]]++ == 0) ranked.push_back(words[i]);
  }
  std::ranges::stable_sort(ranked, std::greater{}, [&](auto word) { return counts[word]; });
  Corpus corpus{.vocab = std::min(most_words, std::ssize(ranked) + 1)};
  for (std::int64_t id = 1; id < corpus.vocab; ++id) ids[ranked[id - 1]] = id;
  for (std::int64_t i = 0; i < total; ++i) {
    const auto known = ids.find(words[i]);
    (i < training ? corpus.train : corpus.held_out)
        .push_back(known != ids.end() ? known->second : 0);
  }
  return corpus;
}

}  // namespace compare
