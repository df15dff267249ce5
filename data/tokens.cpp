#include <fusel/data/detail/token_layout.h>
#include <fusel/data/tokens.h>
#include <fusel/io/detail/archive.h>
#include <fusel/io/detail/hash.h>

#include <algorithm>
#include <cstring>
#include <span>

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

TokenizerMark mark_in(const Json& mark) {
  return {.name = text_of(mark, "name"),
          .base_size = integer_in(member(mark, "base_size"), "base_size", 0, 1 << 24),
          .hash = text_of(mark, "hash")};
}

bool holds_documents(std::string_view file) {
  return file.size() > 8 && file[8] == '{' &&
         file.substr(0, 4096).find(R"("fusel-documents")") != file.npos;
}

std::span<const std::int64_t> elements(const Tensor& offsets) {
  return {static_cast<const std::int64_t*>(offsets.data_ptr()),
          static_cast<std::size_t>(offsets.numel())};
}

}  // namespace

std::int64_t Document::last_turn() const {
  std::int64_t at = std::ssize(counted) - 1;
  while (at > 0 && !counted[at]) --at;
  if (at <= 0) return std::ssize(tokens);
  while (at > 1 && counted[at - 1]) --at;
  return at;
}

TokenFile::TokenFile(const std::filesystem::path& path, std::optional<int> bits) : name_(path) {
  const MappedFile file(path);
  if (holds_documents(file.text())) {
    open_documents();
    return;
  }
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
    tokenizer_ = mark_in(member(layout.notes, "tokenizer"));
  });
}

void TokenFile::open_documents() {
  Archive file = load_archive(name_);
  at_place(name_, [&] {
    if (const std::string& version = file.metadata["version"]; version != "1")
      fail("the file has format version {}, and this fusel reads up to 1", brief(version));
    const auto vector = [&](const char* name, DType dtype) {
      Tensor x = file.tensors[name];
      if (!x.defined() || x.dim() != 1 || x.dtype() != dtype)
        fail("there is no vector {} of {}", name, to_string(dtype));
      return x;
    };
    ids_ = vector("tokens", DType::i32);
    tokens_ = {std::make_shared<Tensor>(ids_), static_cast<const char*>(ids_.data_ptr())};
    size_ = ids_.numel();
    bytes_ = 4;
    signed_ = true;
    counted_ = vector("counted", DType::boolean);
    if (counted_.numel() != size_)
      fail("counted has {} entries for {} tokens", counted_.numel(), size_);
    offsets_ = vector("offsets", DType::i64);
    const auto offsets = elements(offsets_);
    if (offsets.size() < 2 || offsets.front() != 0 || offsets.back() != size_ ||
        std::ranges::adjacent_find(offsets, std::greater_equal()) != offsets.end())
      fail("the offsets do not rise from 0 to the {} tokens", size_);
    if (file.metadata.contains("tokenizer"))
      tokenizer_ = mark_in(parse_object(file.metadata["tokenizer"]));
  });
}

std::string TokenFile::checksum() const {
  if (documents() > 0)
    return hash_of(StateDict{{"tokens", ids_}, {"offsets", offsets_}, {"counted", counted_}});
  return hash_of(std::string_view{tokens_.get(), static_cast<std::size_t>(size_ * bytes_)});
}

std::int64_t TokenFile::documents_for(std::int64_t tokens) const {
  if (documents() == 0) return 0;
  const auto starts = elements(offsets_).first(documents());
  return std::ranges::lower_bound(starts, tokens) - starts.begin();
}

Document TokenFile::document(std::int64_t number, std::int64_t vocab_size, std::int64_t first,
                             std::int64_t count) const {
  if (number < 0 || number >= documents())
    fail("{}: no document {} among {}", name_, number, documents());
  const std::int64_t start = elements(offsets_)[number],
                     length = elements(offsets_)[number + 1] - start;
  if (first < 0 || first >= length || count < 1)
    fail("{}: cannot read {} tokens from {} of a document of {}", name_, count, first, length);
  count = std::min(count, length - first);
  const auto* flags = static_cast<const char*>(counted_.data_ptr()) + start + first;
  Document found{read(start + first, count, vocab_size), std::vector<bool>(flags, flags + count)};
  found.counted[0] = false;
  return found;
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
