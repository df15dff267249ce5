#include <fusel/data/tokens.h>
#include <fusel/io/detail/file.h>

#include <cstring>

namespace fusel::data {
namespace {

constexpr std::size_t header_bytes = 1024;
constexpr std::int32_t narrow_magic = 20240520, wide_magic = 20240801;

/// Tokens of 16 bits are full of control bytes, so a long stretch without any is prose.
bool looks_like_text(std::string_view bytes) {
  const std::string_view start = bytes.substr(0, 4096);
  return start.size() >= 64 && start.find(' ') != std::string_view::npos &&
         std::ranges::none_of(start,
                              [](unsigned char c) { return c < 32 && (c < '\t' || c > '\r'); });
}

}  // namespace

TokenFile::TokenFile(const std::filesystem::path& path) : name_(path) {
  const MappedFile file(path);
  if (file.size == 0) fail("{}: the file is empty", name_);
  std::array<std::int32_t, 3> header{};
  std::memcpy(header.data(), file.data.get(), std::min(file.size, sizeof header));
  const auto [magic, version, count] = header;
  std::size_t skipped = 0;
  if (magic == narrow_magic || magic == wide_magic) {
    width_ = magic == wide_magic ? 4 : 2;
    const int known = magic == wide_magic ? 7 : 1;
    if (version != known)
      fail("{}: the header has version {}, and only {} is known", name_, version, known);
    if (count < 0 || file.size != header_bytes + static_cast<std::size_t>(count) * width_) {
      fail("{}: the header promises {} tokens of {} bytes, but the file has {} bytes in all", name_,
           count, width_, file.size);
    }
    skipped = header_bytes;
  } else if (looks_like_text(file.text())) {
    fail("{}: this is text, not token ids; tokenize it with examples/prepare.py", name_);
  } else if (file.text().starts_with("\x93NUMPY")) {
    fail("{}: this is a .npy file; write the tokens with astype(uint16).tofile()", name_);
  } else if (file.size % 2 != 0) {
    fail("{}: {} bytes are not a whole number of 16-bit tokens", name_, file.size);
  }
  tokens_ = {file.data, file.data.get() + skipped};
  size_ = static_cast<std::int64_t>(file.size - skipped) / width_;
}

std::vector<std::int64_t> TokenFile::read(std::int64_t first, std::int64_t count,
                                          std::int64_t vocab_size) const {
  if (first < 0 || count < 0 || count > size_ - first) {
    fail("{}: cannot read {} tokens from position {} of {}", name_, count, first, size_);
  }
  const auto from = [&](const auto* all) {
    return std::vector<std::int64_t>(all + first, all + first + count);
  };
  const auto tokens = width_ == 4 ? from(reinterpret_cast<const std::uint32_t*>(tokens_.get()))
                                  : from(reinterpret_cast<const std::uint16_t*>(tokens_.get()));
  const auto bad = std::ranges::find_if(tokens, [=](std::int64_t id) { return id >= vocab_size; });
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
