#include <fusel/data/detail/token_layout.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>

namespace fusel::data {
namespace {

using namespace std::string_view_literals;

template <class T>
T number_at(std::string_view file, std::size_t offset) {
  T number = 0;
  if (offset + sizeof number <= file.size()) std::memcpy(&number, &file[offset], sizeof number);
  return number;
}

void require_size(std::string_view file, const TokenLayout& layout, double count) {
  if (static_cast<double>(file.size()) ==
          static_cast<double>(layout.offset) + count * layout.bytes &&
      count >= 0)
    return;
  fail("the header promises {} tokens of {} bytes, but the file has {} bytes in all", count,
       layout.bytes, file.size());
}

constexpr std::int32_t narrow_magic = 20240520, wide_magic = 20240801;

/// 256 int32, of which the first three are the magic number, a version and the count.
TokenLayout llm_c_layout(std::string_view file) {
  const bool wide = number_at<std::int32_t>(file, 0) == wide_magic;
  TokenLayout layout{.offset = 1024, .bytes = wide ? 4 : 2};
  const int version = number_at<std::int32_t>(file, 4), known = wide ? 7 : 1;
  if (version != known) fail("the header has version {}, and only {} is known", version, known);
  require_size(file, layout, number_at<std::int32_t>(file, 8));
  const std::string_view notes = file.substr(256, 768);
  if (notes.starts_with(R"({"format": "fusel-tokens")"))
    layout.notes = parse_object(notes.substr(0, notes.find('\0')));
  return layout;
}

/// The magic string, a version, the header's length, and a Python dictionary such as
/// {'descr': '<u2', 'fortran_order': False, 'shape': (3, 4), }. Rows are read end to end.
TokenLayout npy_layout(std::string_view file) {
  const bool short_length = number_at<std::uint8_t>(file, 6) == 1;
  const std::size_t start = short_length ? 10 : 12;
  const std::size_t end = start + (short_length ? number_at<std::uint16_t>(file, 8)
                                                : number_at<std::uint32_t>(file, 8));
  if (end > file.size()) fail("the .npy header needs {} bytes: the file is truncated", end);
  const std::string_view header = file.substr(start, end - start);
  const auto value = [&](std::string_view key, char opening, char closing) {
    const std::size_t at = header.find(key);
    const std::size_t first = at == header.npos ? at : header.find(opening, at + key.size());
    if (first == header.npos) fail("the .npy header has no {}", key);
    return header.substr(first + 1, header.find(closing, first + 1) - first - 1);
  };
  const std::string_view type = value("'descr'", '\'', '\'');
  if (type.size() != 3 || type[0] == '>' || (type[1] != 'i' && type[1] != 'u') ||
      "1248"sv.find(type[2]) == type.npos) {
    fail("the array has dtype {}, but ids must be little-endian integers", brief(type));
  }
  TokenLayout layout{.offset = end, .bytes = type[2] - '0', .is_signed = type[1] == 'i'};
  double count = 1;
  int long_dimensions = 0;
  for (std::string_view shape = value("'shape'", '(', ')'); !shape.empty();) {
    std::uint64_t size = 0;
    const char* next = std::from_chars(shape.data(), shape.data() + shape.size(), size).ptr;
    if (next != shape.data()) count *= static_cast<double>(size), long_dimensions += size > 1;
    shape.remove_prefix(std::max<std::ptrdiff_t>(1, next - shape.data()));
  }
  if (long_dimensions > 1 && header.find("True") != header.npos)
    fail("the array is in Fortran order; save numpy.ascontiguousarray() of it");
  require_size(file, layout, count);
  return layout;
}

/// Ids of 16 bits are full of control bytes, so a stretch without any is prose. A short stretch may
/// lack them by chance, and counts only if it is ASCII or ends a line.
bool looks_like_text(std::string_view file) {
  const std::string_view start = file.substr(0, 4096);
  const auto is_control = [](unsigned char c) { return c < 32 && (c < '\t' || c > '\r'); };
  const auto is_printable = [](char c) { return c >= ' ' && c <= '~'; };
  if (std::ranges::any_of(start, is_control)) return false;
  return start.size() >= 64 ||
         (start.size() >= 6 && (start.ends_with('\n') || std::ranges::all_of(start, is_printable)));
}

/// Read as 16 bits, wider ids alternate between one large part and `parts` - 1 that are next to 0.
bool looks_wider(std::string_view file, std::size_t parts) {
  const std::size_t count = std::min<std::size_t>(file.size() / 2 / parts, 1 << 16);
  if (file.size() % (2 * parts) != 0 || count < 4) return false;
  const auto part = [&](std::size_t i) { return number_at<std::uint16_t>(file, 2 * i); };
  std::uint16_t highest = 0;
  for (std::size_t i = 0; i < count * parts; ++i) {
    if (i % parts != 0) highest = std::max(highest, part(i));
  }
  std::size_t above = 0, not_padding = 0;
  for (std::size_t i = 0; i < count; ++i) {
    above += part(i * parts) > highest;
    not_padding += part(i * parts) != 0;
  }
  // No vocabulary has 2^20 ids.
  return highest < 16 && above > 2 && 2 * above > not_padding;
}

void refuse_other_kinds(std::string_view file) {
  constexpr std::array<std::pair<std::string_view, const char*>, 12> kinds{{
      {"\x1f\x8b\x08", "a gzip file; decompress it first"},
      {"\x28\xb5\x2f\xfd", "a zstd file; decompress it first"},
      {"\xfd\x37zXZ", "an xz file; decompress it first"},
      {"BZh", "a bzip2 file; decompress it first"},
      {"PK\x03\x04", "a zip archive, as .npz and .pt files are; write the ids with numpy.save()"},
      {"\x80\x04\x95", "a pickle; write the ids with numpy.save()"},
      {"\x80\x05\x95", "a pickle; write the ids with numpy.save()"},
      {"PAR1", "a Parquet file; write the ids with numpy.save()"},
      {"ARROW1", "an Arrow file; write the ids with numpy.save()"},
      {"\xff\xff\xff\xff", "an Arrow stream; write the ids with numpy.save()"},
      {"\x89HDF", "an HDF5 file; write the ids with numpy.save()"},
      {"MMIDIDX", "Megatron's index; pass the .bin file beside it"},
  }};
  for (const auto& [magic, kind] : kinds) {
    if (file.starts_with(magic)) fail("this looks like {}", kind);
  }
  if (number_at<std::uint64_t>(file, 0) < file.size() && file.size() > 10 &&
      file.substr(8, 2) == "{\"")
    fail("this looks like a safetensors file, not token ids");
  if (looks_like_text(file) || file.starts_with("\xff\xfe") || file.starts_with("\xfe\xff"))
    fail("this looks like text, not token ids; tokenize it with fusel-prepare");
  for (const int bits : {64, 32}) {
    if (!looks_wider(file, bits / 16)) continue;
    fail("these look like ids of {0} bits; pass --token-bits {0}, or --token-bits 16 to insist",
         bits);
  }
}

}  // namespace

TokenLayout layout_of(std::string_view file, std::optional<int> bits) {
  if (bits && bits != 16 && bits != 32 && bits != 64) fail("ids cannot have {} bits", *bits);
  if (file.empty()) fail("the file is empty");
  const auto magic = number_at<std::int32_t>(file, 0);
  if (magic == narrow_magic || magic == wide_magic) return llm_c_layout(file);
  if (file.starts_with("\x93NUMPY")) return npy_layout(file);
  if (!bits) refuse_other_kinds(file);
  const TokenLayout layout{.bytes = bits.value_or(16) / 8, .is_signed = bits > 16};
  if (file.size() % layout.bytes != 0)
    fail("{} bytes are not a whole number of {}-bit tokens", file.size(), 8 * layout.bytes);
  return layout;
}

}  // namespace fusel::data
