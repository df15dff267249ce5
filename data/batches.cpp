#include <fusel/data/batches.h>
#include <fusel/tensor/detail/fail.h>
#include <fusel/tensor/detail/impl.h>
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

/// For each token, whether the teacher says anything of it in the row before.
std::vector<bool> counted_tokens(const CachedSequence& sequence) {
  const std::vector<std::int32_t> slots = sequence.ids.to_vector<std::int32_t>();
  std::vector<bool> counted(sequence.ids.size(0));
  for (Int i = 0, k = sequence.ids.size(1); i < std::ssize(slots) - k; ++i) {
    if (slots[i] >= 0) counted[i / k + 1] = true;
  }
  return counted;
}

Windows windows_of(const Source& source, Int number, Int seq_len) {
  if (const auto* file = std::get_if<TokenFile>(&source))
    return cut_into_windows(number, file->counted(number), seq_len);
  const auto& cache = std::get<TeacherCache>(source);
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
    const auto [windows, left_out] = windows_of(source, number, options.seq_len);
    all.insert(all.end(), windows.begin(), windows.end());
    packing.cut += windows.size() > 1 ? 1 : 0;
    packing.left_out += left_out ? 1 : 0;
    packing.uncounted += windows.empty() && !left_out ? 1 : 0;
  }
  return all;
}

/// A run of tokens in a row. Its content may have one more than its positions, as the last label.
struct Piece {
  CachedSequence content;
  std::vector<bool> labelled;  // [positions]
  bool ends_document = true;
};

Piece piece_of(const Document& document) {
  return {{from_vector(document.tokens)}, {document.counted.begin() + 1, document.counted.end()}};
}

Piece read_span(const Source& source, Int sequence, Span span, Int vocab_size) {
  if (const auto* cache = std::get_if<TeacherCache>(&source)) {
    const CachedSequence content = cache->read(sequence, span.first, span.count);
    const std::vector<bool> counted = counted_tokens(content);
    return {content, {counted.begin() + 1, counted.end()}};
  }
  const auto& file = std::get<TokenFile>(source);
  if (!is_stream(source))
    return piece_of(file.document(sequence, vocab_size, span.first, span.count));
  std::vector<Int> tokens = file.read(span.first, span.count, vocab_size);
  if (const std::optional<Int>& bos = file.provenance().bos_id) tokens.insert(tokens.begin(), *bos);
  return piece_of({tokens, std::vector(tokens.size(), true)});
}

void read_window(const Source& source, const Window& window, Int vocab_size,
                 std::vector<Piece>& row) {
  // No context counts, nor does the token after it. A stream's only context is its BOS.
  for (const Span context : {window.start, window.question}) {
    if (context.count == 0 || is_stream(source)) continue;
    row.push_back({read_span(source, window.sequence, context, vocab_size).content,
                   std::vector(context.count, false), false});
  }
  row.push_back(read_span(source, window.sequence, window.text, vocab_size));
  std::fill_n(row.back().labelled.begin(), std::max<Int>(0, window.overlap - 1), false);
}

/// Lays each row's pieces end to end, pads the rows, and moves them to the device.
Batch collate(const std::vector<std::vector<Piece>>& rows, bool packed, Device device) {
  constexpr Int no_label = -100;
  const Int size = std::ssize(rows);
  Int time = 0;
  for (const std::vector<Piece>& row : rows) {
    Int length = 0;
    for (const Piece& piece : row) length += std::ssize(piece.labelled);
    time = std::max(time, length);
  }

  std::vector<Int> labels, documents;
  std::vector<std::pair<const Piece*, Int>> places;
  for (Int end = time; const std::vector<Piece>& row : rows) {
    for (Int start = end - time; const Piece& piece : row) {
      places.emplace_back(&piece, std::ssize(labels));
      const std::vector<Int> tokens = piece.content.tokens.to_vector<Int>();
      for (std::size_t t = 0; t < piece.labelled.size(); ++t)
        labels.push_back(piece.labelled[t] ? tokens[t + 1] : no_label);
      if (piece.ends_document) start += documents.emplace_back(std::ssize(labels) - start);
    }
    if (std::ssize(labels) < end) documents.push_back(end - std::ssize(labels));
    labels.resize(end, no_label);
    end += time;
  }
  const auto moved = [&](const Tensor& x) {
    return device.is_cpu() ? x : copy_of(x, x.dtype(), device);
  };
  const auto padded = [&](Tensor CachedSequence::* part, double padding, DType dtype) {
    const Tensor& sample = places[0].first->content.*part;
    if (!sample.defined()) return Tensor{};
    Int width = 0;
    for (const auto& [piece, first] : places)
      width = std::max(width, (piece->content.*part).size(-1));
    const Tensor all =
        full(sample.dim() == 2 ? Shape{size, time, width} : Shape{size, time}, padding, dtype);
    for (const auto& [piece, first] : places) {
      const Tensor& own = piece->content.*part;
      const Shape shape = own.shape().with(0, std::ssize(piece->labelled));
      alias(all, shape, all.strides().without(0), first * all.stride(1))
          .copy_(alias(own, shape, own.strides()));
    }
    return moved(all);
  };
  return {.tokens = padded(&CachedSequence::tokens, 0, DType::i64),
          .labels = moved(from_vector(labels, {size, time})),
          .ids = padded(&CachedSequence::ids, -1, DType::i32),
          .logprobs = padded(&CachedSequence::logprobs, 0, DType::f32),
          .tail_logprob = padded(&CachedSequence::tail_logprob, 0, DType::f32),
          .counted = size * time - std::ranges::count(labels, no_label),
          .documents = packed ? documents : std::vector<Int>{},
          .samples = padded(&CachedSequence::samples, -1, DType::i32)};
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
    : source_(std::move(source)), options_(options) {
  if (options.rank < 0 || options.rank >= options.ranks)
    fail("Batches: there is no rank {} among {}", options.rank, options.ranks);
  if (options.batch_size < 1 || options.seq_len < 0)
    fail("Batches: batch_size cannot be {} with seq_len {}", options.batch_size, options.seq_len);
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

Int Batches::max_time() const { return std::ranges::max(rows_.lengths()); }

Batch Batches::read(const std::vector<std::span<const Window>>& rows) const {
  std::vector<std::vector<Piece>> pieces;
  for (const std::span<const Window> row : rows) {
    pieces.emplace_back();
    for (const Window& window : row)
      read_window(source_, window, options_.vocab_size, pieces.back());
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

}  // namespace fusel::data
