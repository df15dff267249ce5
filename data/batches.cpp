#include <fusel/data/detail/pieces.h>
#include <fusel/tensor/detail/fail.h>
#include <fusel/tensor/factories.h>

#include <algorithm>

namespace fusel::data {
namespace {

constexpr Int stream_row = 512;

bool is_stream(const Source& source) {
  const auto* file = std::get_if<TokenFile>(&source);
  return file != nullptr && file->documents() == 0;
}

/// The lengths of the documents or cached sequences that start within `max_tokens`.
std::vector<Int> lengths_in(const Source& source, Int max_tokens) {
  const Int count = documents_in(source);
  std::vector<Int> lengths;
  for (Int total = 0; std::ssize(lengths) < count && total < max_tokens; total += lengths.back())
    lengths.push_back(
        std::visit([&](const auto& s) { return s.length(std::ssize(lengths)); }, source));
  return lengths;
}

/// Rows with room for several documents leave little padding, but little data needs short rows to
/// make enough steps.
Int row_for(const std::vector<Int>& lengths) {
  Int longest = 0, total = 0;
  for (const Int length : lengths) longest = std::max(longest, length - 1), total += length;
  const Int wanted = std::max(longest, std::clamp<Int>(total / 100, stream_row, 2048));
  return std::min((wanted + 63) / 64 * 64, longest_default_row);
}

/// A window that starts with a BOS shares no token with the one before.
std::vector<Window> windows_of_stream(const TokenFile& file, const BatchOptions& options) {
  const Int size = std::min(file.size(), options.max_tokens);
  const Int bos = file.provenance().bos_id ? 1 : 0, shared = options.disjoint ? 0 : 1;
  const Int count = options.seq_len + shared - bos, stride = bos == 1 ? count : options.seq_len;
  std::vector<Window> windows;
  for (Int first = 0; count + bos > 1 && first + 1 < size + bos; first += stride)
    windows.push_back({.text = {first, std::min(count, size - first)}, .start = {0, bos}});
  return windows;
}

Windows windows_of(const TokenFile& file, Int number, Int seq_len) {
  return cut_into_windows(number, file.counted(number), seq_len);
}

Windows windows_of(const TeacherCache& cache, Int number, Int seq_len) {
  const Int length = cache.length(number);
  if (length < 2) return {};
  // As a rule the last row settles it, which saves reading the others.
  if (length <= seq_len + 1 && counted_tokens(cache.read(number, length - 2, 2)).back())
    return {{{number, {0, length}}}};
  return cut_into_windows(number, counted_tokens(cache.read(number)), seq_len);
}

std::vector<Window> windows_of_sequences(const Source& source, const BatchOptions& options,
                                         Packing& packing) {
  std::vector<Window> all;
  packing.documents = std::ssize(lengths_in(source, options.max_tokens));
  for (Int number = 0; number < packing.documents; ++number) {
    const auto [windows, left_out] =
        std::visit([&](const auto& s) { return windows_of(s, number, options.seq_len); }, source);
    all.insert(all.end(), windows.begin(), windows.end());
    packing.cut += windows.size() > 1 ? 1 : 0;
    packing.left_out += left_out ? 1 : 0;
    packing.uncounted += windows.empty() && !left_out ? 1 : 0;
  }
  return all;
}

}  // namespace

std::string name_of(const Source& source) {
  const auto* file = std::get_if<TokenFile>(&source);
  return file != nullptr ? file->name() : std::get<TeacherCache>(source).folder().native();
}

Int documents_in(const Source& source) {
  const auto* cache = std::get_if<TeacherCache>(&source);
  return cache != nullptr ? cache->size() : std::get<TokenFile>(source).documents();
}

Document document_in(const Source& source, Int number) {
  if (const auto* file = std::get_if<TokenFile>(&source)) return file->document(number, INT64_MAX);
  const CachedSequence sequence = std::get<TeacherCache>(source).read(number);
  return {sequence.tokens.to_vector<Int>(), counted_tokens(sequence)};
}

Int default_seq_len(const Source& source, Int max_tokens) {
  return is_stream(source) ? stream_row : row_for(lengths_in(source, max_tokens));
}

Batches::Batches(Source source, const BatchOptions& options)
    : source_(std::move(source)), options_(checked(options)) {
  if (options_.seq_len == 0) options_.seq_len = default_seq_len(source_, options_.max_tokens);
  const auto* file = std::get_if<TokenFile>(&source_);
  packed_ =
      file != nullptr ? file->documents() > 0 : std::get<TeacherCache>(source_).info().documents;
  std::visit([&](const auto& any) { any.require_below(options_.vocab_size); }, source_);
  if (is_stream(source_)) {
    rows_ = Rows(windows_of_stream(*file, options_));
    if (rows() == 0) fail("{}: at least 2 tokens are needed", file->name());
    return;
  }
  Packing& packing = packing_.emplace();
  std::vector<Window> windows = windows_of_sequences(source_, options_, packing);
  if (windows.empty()) {
    fail("{}: {}", name_of(source_),
         packing.left_out > 0 ? fmt::format("no prompt fits a row of {}", options_.seq_len)
         : file != nullptr    ? "no document has a token that counts"
                              : "the cache has no rows to learn from");
  }
  rows_ = packed_ ? Rows(windows, options_.seq_len) : Rows(std::move(windows));
  packing.padding = 1 - static_cast<double>(positions()) / static_cast<double>(rows() * max_time());
}

Int Batches::max_time() const {
  Int longest = 0;
  for (Int row = 0; row < rows(); ++row) longest = std::max(longest, rows_.length(row));
  return longest;
}

Batch Batches::read(const std::vector<std::span<const Window>>& rows) const {
  std::vector<std::vector<Piece>> pieces;
  for (const std::span<const Window> row : rows) {
    pieces.emplace_back();
    for (const Window& window : row)
      pieces.back().push_back(read_piece(source_, window, options_.vocab_size));
  }
  Batch batch = collate(pieces, packed_, options_.device);
  if (const auto* cache = std::get_if<TeacherCache>(&source_))
    batch.temperature = cache->info().temperature;
  return batch;
}

Batch Batches::operator[](Int number) {
  if (number < 0) fail("Batches: there is no batch {}", number);
  return shuffled((number * options_.ranks + options_.rank) * options_.batch_size,
                  options_.batch_size);
}

Batch Batches::shuffled(Int first, Int count) {
  if (first < 0 || count < 1) fail("Batches: cannot take {} rows from row {}", count, first);
  std::vector<std::span<const Window>> chosen(count);
  for (auto& row : chosen) row = rows_.shuffled(first++, options_.seed);
  return read(chosen);
}

Batch Batches::in_order(Int first, std::optional<Int> count) const {
  const Int taken = std::min(count.value_or(options_.batch_size), rows() - first);
  if (first < 0 || taken < 1) fail("Batches: there is no row {} among {}", first, rows());
  std::vector<std::span<const Window>> chosen(taken);
  for (auto& row : chosen) row = rows_[first++];
  return read(chosen);
}

Batch pack(const std::vector<Document>& documents, const BatchOptions& options) {
  if (documents.empty()) fail("pack: there are no documents");
  std::vector<Int> lengths;
  lengths.reserve(documents.size());
  for (const Document& document : documents) lengths.push_back(std::ssize(document.tokens));
  const Int seq_len = options.seq_len > 0 ? options.seq_len : row_for(lengths);
  std::vector<Window> windows;
  for (const auto& [tokens, counted] : documents) {
    const Int number = std::ssize(windows), length = lengths[number];
    if (length < 2 || length > seq_len + 1 || counted.size() != tokens.size()) {
      fail("pack: document {} has {} tokens and {} flags, but needs 2 to {} of both", number,
           length, counted.size(), seq_len + 1);
    }
    windows.push_back({number, {0, length}});
  }
  const Rows rows(windows, seq_len);
  std::vector<std::vector<Piece>> pieces(rows.size());
  for (Int row = 0; row < rows.size(); ++row) {
    for (const Window& window : rows[row])
      pieces[row].push_back(piece_of(documents[window.sequence]));
  }
  return collate(pieces, true, options.device);
}

void for_each_batch(const TokenFile& tokens, Int first, const BatchOptions& options,
                    const std::function<void(const Tensor&)>& f) {
  const std::optional<Int>& bos = tokens.provenance().bos_id;
  const Int end = std::min(tokens.size(), checked(options).max_tokens);
  const Int stride = (options.seq_len > 0 ? options.seq_len : stream_row) - (bos ? 1 : 0);
  if (stride < 1) fail("for_each_batch: seq_len 1 leaves no room after the BOS");
  for (Int at = first * stride; at < end;) {
    const Int count = std::min(stride, end - at),
              rows = std::min(options.batch_size, (end - at) / count);
    std::vector<Int> ids;
    for (Int row = 0; row < rows; ++row, at += count) {
      if (bos) ids.push_back(*bos);
      std::ranges::copy(tokens.read(at, count, options.vocab_size), std::back_inserter(ids));
    }
    f(moved(from_vector(ids, {rows, std::ssize(ids) / rows}), options.device));
  }
}

}  // namespace fusel::data
