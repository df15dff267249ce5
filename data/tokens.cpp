#include <fusel/data/detail/token_layout.h>
#include <fusel/data/tokens.h>
#include <fusel/io/detail/archive.h>

#include <algorithm>
#include <cstring>

namespace fusel::data {
namespace {

constexpr int newest_token_format = 2;

/// The copies allow for a header that leaves the ids unaligned.
template <class Unsigned>
void widen(const char* from, bool is_signed, std::vector<Int>& to) {
  for (Int& id : to) {
    Unsigned bits = 0;
    std::memcpy(&bits, from, sizeof bits);
    from += sizeof bits;
    id = is_signed ? static_cast<std::make_signed_t<Unsigned>>(bits) : static_cast<Int>(bits);
  }
}

std::string text_of(const Json& object, const char* key) {
  if (!member(object, key).is_string()) fail("the header's notes have no {}", key);
  return object[key];
}

/// `notes` are those of a stream's header, or the metadata of a file of documents.
Provenance provenance_in(const Json& notes) {
  known_version(member(notes, "version"), newest_token_format);
  Provenance found;
  if (const Json& mark = member(notes, "tokenizer"); !mark.is_null()) {
    found.mark = {.name = text_of(mark, "name"),
                  .base_size = integer_in(member(mark, "base_size"), "base_size", 0, 1 << 24),
                  .hash = text_of(mark, "hash")};
  }
  for (const Json& id : member(notes, "stop_ids"))
    found.stop_ids.push_back(integer_in(id, "stop_ids", 0, INT32_MAX));
  if (notes.contains("bos_id")) found.bos_id = integer_in(notes["bos_id"], "bos_id", 0, INT32_MAX);
  return found;
}

bool holds_documents(std::string_view file) {
  return file.size() > 8 && file[8] == '{' &&
         file.substr(0, 4096).find(R"("fusel-documents")") != file.npos;
}

Tensor vector_in(Archive& file, const char* name, DType dtype) {
  Tensor x = file.tensors[name];
  if (!x.defined() || x.dim() != 1 || x.dtype() != dtype)
    fail("there is no vector {} of {}", name, to_string(dtype));
  return x;
}

/// Where each of `ranges` ranges starts among `total` elements, and then `total`.
std::vector<Int> offsets_in(Archive& file, const char* name, std::optional<Int> ranges, Int total) {
  std::vector<Int> offsets = vector_in(file, name, DType::i64).to_vector<Int>();
  if (offsets.size() < 2 || offsets.front() != 0 || offsets.back() != total ||
      !std::ranges::is_sorted(offsets))
    fail("the {} do not rise from 0 to {}", name, total);
  if (ranges && std::ssize(offsets) != *ranges + 1)
    fail("{} has {} entries for {} documents", name, offsets.size(), *ranges);
  return offsets;
}

/// Where the last run of counted tokens starts. If none is counted, this is the length.
Int last_turn(const std::vector<bool>& counted) {
  Int at = std::ssize(counted) - 1;
  while (at > 0 && !counted[at]) --at;
  if (at <= 0) return std::ssize(counted);
  while (counted[at - 1]) --at;
  return at;
}

}  // namespace

/// Only the tokens stay mapped, so nothing else can change under a run.
struct TokenFile::Content {
  void open_stream(const MappedFile& file, std::optional<int> bits);
  void open_documents(Archive file);
  std::string hash_of_tokens() const {
    return hash_of(std::string_view{tokens.get(), static_cast<std::size_t>(size * layout.bytes)});
  }

  std::string name;
  FileStamp stamp;
  Provenance provenance;
  std::shared_ptr<const char> tokens;
  Int size = 0;
  TokenLayout layout{.bytes = 4, .is_signed = true};

  // A stream has none of these, and version 1 only the first three.
  StateDict tensors;
  std::vector<Int> offsets;  // [documents + 1]
  const char* counted = nullptr;
  // A prompt is the first prompt_shared of a document's tokens, and then its own prompt_tokens.
  std::vector<std::int32_t> prompt_shared, prompt_tokens;
  std::string record_ids;
  std::vector<Int> prompt_offsets, record_id_offsets;
};

void TokenFile::Content::open_stream(const MappedFile& file, std::optional<int> bits) {
  layout = layout_of(file.text(), bits);
  stamp = file.stamp;
  tokens = {file.data, file.data.get() + layout.offset};
  size = static_cast<Int>(file.size - layout.offset) / layout.bytes;
  if (layout.notes.is_null()) return;
  provenance = provenance_in(layout.notes);
  if (text_of(layout.notes, "checksum") != hash_of_tokens())
    fail("the file is damaged: its tokens do not match its checksum");
}

void TokenFile::Content::open_documents(Archive file) {
  Json notes = Json::object();
  for (const auto& [key, text] : file.metadata) notes[key] = Json::parse(text, nullptr, false);
  provenance = provenance_in(notes);
  provenance.tokenizer_files = std::move(file.files);
  stamp = file.stamp;

  const Tensor ids = vector_in(file, "tokens", DType::i32);
  tokens = {std::make_shared<Tensor>(ids), static_cast<const char*>(ids.data_ptr())};
  size = ids.numel();
  const Tensor flags = vector_in(file, "counted", DType::boolean);
  if (flags.numel() != size) fail("counted has {} entries for {} tokens", flags.numel(), size);
  counted = static_cast<const char*>(flags.data_ptr());
  offsets = offsets_in(file, "offsets", {}, size);
  if (std::ranges::adjacent_find(offsets) != offsets.end())
    fail("the offsets have an empty document");
  tensors = {{"tokens", ids}, {"offsets", file.tensors["offsets"]}, {"counted", flags}};
  if (notes["version"] == 1) return;

  const Int documents = std::ssize(offsets) - 1;
  prompt_shared = vector_in(file, "prompt_shared", DType::i32).to_vector<std::int32_t>();
  if (std::ssize(prompt_shared) != documents)
    fail("prompt_shared has {} entries for {} documents", prompt_shared.size(), documents);
  prompt_tokens = vector_in(file, "prompt_tokens", DType::i32).to_vector<std::int32_t>();
  prompt_offsets = offsets_in(file, "prompt_offsets", documents, std::ssize(prompt_tokens));
  record_ids = std::move(file.bytes["record_ids"]);
  record_id_offsets = offsets_in(file, "record_id_offsets", documents, std::ssize(record_ids));
  tensors = std::move(file.tensors);
}

TokenFile::TokenFile(const std::filesystem::path& path, std::optional<int> bits) {
  const auto content = std::make_shared<Content>();
  content->name = path;
  if (const MappedFile file(path); holds_documents(file.text())) {
    Archive archive = load_archive(path);
    at_place(path, [&] { content->open_documents(std::move(archive)); });
  } else {
    at_place(path, [&] { content->open_stream(file, bits); });
  }
  content_ = content;
}

const std::string& TokenFile::name() const { return content_->name; }
Int TokenFile::size() const { return content_->size; }
const Provenance& TokenFile::provenance() const { return content_->provenance; }
Int TokenFile::documents() const { return std::max<Int>(0, std::ssize(content_->offsets) - 1); }

std::string TokenFile::checksum() const {
  const Content& c = *content_;
  return c.stamp.guard([&] {
    if (documents() > 0)
      return hash_of(c.tensors) + (c.record_ids.empty() ? "" : hash_of(c.record_ids));
    const std::optional<Int>& bos = c.provenance.bos_id;
    return bos ? fmt::format("{} after {}", c.hash_of_tokens(), *bos) : c.hash_of_tokens();
  });
}

std::vector<Int> TokenFile::read(Int first, Int count, Int vocab_size) const {
  const Content& c = *content_;
  if (first < 0 || count < 0 || count > c.size - first)
    fail("{}: cannot read {} tokens from position {} of {}", c.name, count, first, c.size);
  const int bytes = c.layout.bytes;
  const auto convert = bytes == 1   ? widen<std::uint8_t>
                       : bytes == 2 ? widen<std::uint16_t>
                       : bytes == 4 ? widen<std::uint32_t>
                                    : widen<std::uint64_t>;
  std::vector<Int> tokens = c.stamp.guard([&] {
    std::vector<Int> ids(count);
    convert(c.tokens.get() + first * bytes, c.layout.is_signed, ids);
    return ids;
  });
  const auto bad = std::ranges::find_if(tokens, [=](Int id) { return id < 0 || id >= vocab_size; });
  if (bad != tokens.end()) {
    fail("{}: token {} at position {} is outside the vocabulary of {}", c.name, *bad,
         first + (bad - tokens.begin()), vocab_size);
  }
  return tokens;
}

void TokenFile::require_below(Int vocab_size) const {
  if (const Int bos = provenance().bos_id.value_or(0); bos >= vocab_size)
    fail("{}: its BOS, {}, is outside the vocabulary of {}", name(), bos, vocab_size);
  constexpr Int block = 1 << 16;
  for (Int first = 0; first < size(); first += block)
    read(first, std::min(block, size() - first), vocab_size);
}

Int TokenFile::length(Int number) const {
  if (number < 0 || number >= documents())
    fail("{}: no document {} among {}", name(), number, documents());
  return content_->offsets[number + 1] - content_->offsets[number];
}

std::vector<bool> TokenFile::counted(Int number) const {
  std::vector<bool> flags(length(number));
  std::copy_n(content_->counted + content_->offsets[number], flags.size(), flags.begin());
  flags[0] = false;
  return flags;
}

Document TokenFile::document(Int number, Int vocab_size, Int first, Int count) const {
  const Int whole = length(number), start = content_->offsets[number] + first;
  if (first < 0 || first >= whole || count < 1)
    fail("{}: cannot read {} tokens from {} of a document of {}", name(), count, first, whole);
  count = std::min(count, whole - first);
  const char* flags = content_->counted + start;
  Document found{read(start, count, vocab_size), std::vector<bool>(flags, flags + count)};
  if (first == 0) found.counted[0] = false;
  return found;
}

std::vector<Int> TokenFile::prompt(Int number, Int vocab_size) const {
  const Content& c = *content_;
  const Int whole = length(number);
  if (c.prompt_shared.empty())
    return read(c.offsets[number], last_turn(counted(number)), vocab_size);
  const Int shared = c.prompt_shared[number];
  if (shared < 0 || shared > whole)
    fail("{}: document {} has {} tokens, but prompt_shared {}", c.name, number, whole, shared);
  std::vector<Int> ids = read(c.offsets[number], shared, vocab_size);
  ids.insert(ids.end(), c.prompt_tokens.begin() + c.prompt_offsets[number],
             c.prompt_tokens.begin() + c.prompt_offsets[number + 1]);
  if (std::ranges::any_of(ids, [=](Int id) { return id < 0 || id >= vocab_size; }))
    fail("{}: prompt {} has a token outside the vocabulary of {}", c.name, number, vocab_size);
  return ids.empty() ? read(c.offsets[number], 1, vocab_size) : ids;
}

std::string TokenFile::record_id(Int number) const {
  const std::vector<Int>& at = content_->record_id_offsets;
  if (length(number) == 0 || at.empty()) return {};
  return content_->record_ids.substr(at[number], at[number + 1] - at[number]);
}

}  // namespace fusel::data
