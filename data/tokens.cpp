#include <fusel/data/detail/token_layout.h>
#include <fusel/data/tokens.h>
#include <fusel/io/detail/file.h>
#include <fusel/io/detail/hash.h>

#include <cstring>

namespace fusel::data {
namespace {

/// The copies allow for a header that leaves the ids unaligned.
template <class Unsigned>
void widen(const char* from, bool is_signed, std::vector<std::int64_t>& to) {
  for (std::int64_t& id : to) {
    Unsigned bits = 0;
    std::memcpy(&bits, from, sizeof bits);
    from += sizeof bits;
    id = is_signed ? static_cast<std::make_signed_t<Unsigned>>(bits)
                   : static_cast<std::int64_t>(bits);
  }
}

std::string text_of(const Json& object, const char* key) {
  if (!member(object, key).is_string()) fail("the header's notes have no {}", key);
  return object[key];
}

}  // namespace

TokenFile::TokenFile(const std::filesystem::path& path, std::optional<int> bits) : name_(path) {
  const MappedFile file(path);
  at_place(name_, [&] {
    const TokenLayout layout = layout_of(file.text(), bits);
    tokens_ = {file.data, file.data.get() + layout.offset};
    size_ = static_cast<std::int64_t>(file.size - layout.offset) / layout.bytes;
    bytes_ = layout.bytes;
    signed_ = layout.is_signed;
    if (layout.notes.is_null()) return;
    if (member(layout.notes, "version") != 1) {
      fail("the file has format version {}, and this fusel reads up to 1",
           brief(member(layout.notes, "version")));
    }
    if (text_of(layout.notes, "checksum") != checksum())
      fail("the file is damaged: its tokens do not match its checksum");
    const Json& mark = member(layout.notes, "tokenizer");
    tokenizer_ = {.name = text_of(mark, "name"),
                  .base_size = integer_in(member(mark, "base_size"), "base_size", 0, 1 << 24),
                  .hash = text_of(mark, "hash")};
  });
}

std::string TokenFile::checksum() const {
  return hash_of({tokens_.get(), static_cast<std::size_t>(size_ * bytes_)});
}

std::vector<std::int64_t> TokenFile::read(std::int64_t first, std::int64_t count,
                                          std::int64_t vocab_size) const {
  if (first < 0 || count < 0 || count > size_ - first) {
    fail("{}: cannot read {} tokens from position {} of {}", name_, count, first, size_);
  }
  std::vector<std::int64_t> tokens(count);
  const auto convert = bytes_ == 1   ? widen<std::uint8_t>
                       : bytes_ == 2 ? widen<std::uint16_t>
                       : bytes_ == 4 ? widen<std::uint32_t>
                                     : widen<std::uint64_t>;
  convert(tokens_.get() + first * bytes_, signed_, tokens);
  const auto bad =
      std::ranges::find_if(tokens, [=](std::int64_t id) { return id < 0 || id >= vocab_size; });
  if (bad != tokens.end()) {
    fail("{}: token {} at position {} is outside the vocabulary of {}", name_, *bad,
         first + (bad - tokens.begin()), vocab_size);
  }
  return tokens;
}

void TokenFile::require_below(std::int64_t vocab_size) const {
  constexpr std::int64_t block = 1 << 16;
  for (std::int64_t first = 0; first < size_; first += block)
    read(first, std::min(block, size_ - first), vocab_size);
}

}  // namespace fusel::data
