#include <fusel/data/detail/collate.h>
#include <fusel/tensor/detail/fail.h>
#include <fusel/tensor/factories.h>

#include <algorithm>

namespace fusel::data {
namespace {

using Int = std::int64_t;

/// For each row, whether it has a slot that is not empty.
std::vector<bool> taught_rows(const Tensor& ids) {
  const std::vector<std::int32_t> slots = ids.to_vector<std::int32_t>();
  std::vector<bool> taught(ids.size(0));
  for (Int i = 0, k = ids.size(1); i < std::ssize(slots); ++i) {
    if (slots[i] >= 0) taught[i / k] = true;
  }
  return taught;
}

bool teaches(const TeacherCache& cache, Int sequence, Int first, Int count) {
  return std::ranges::count(taught_rows(cache.read(sequence, first, count).ids), true) > 0;
}

/// Each window ends in a counted token, since what follows the last one changes no loss.
std::vector<Window> windows_of_documents(const TokenFile& file, const BatchOptions& options,
                                         Packing& packing) {
  std::vector<Window> windows;
  packing.documents = file.documents_for(options.max_tokens);
  for (Int number = 0; number < packing.documents; ++number) {
    const std::vector<bool> counted = file.document(number, options.vocab_size).counted;
    const std::size_t before = windows.size();
    for (Int end = std::ssize(counted) - 1; end > 0; --end) {
      if (!counted[end]) continue;
      const Int first = std::max<Int>(0, end - options.seq_len);
      windows.push_back({number, first, end - first});
      end = first + 1;
    }
    packing.uncounted += windows.size() == before ? 1 : 0;
    packing.cut += windows.size() > before && windows[before].first > 0 ? 1 : 0;
  }
  return windows;
}

Piece read_piece(const TokenFile& file, Window window, Int vocab_size) {
  if (file.documents() > 0)
    return piece_of(file.document(window.sequence, vocab_size, window.first, window.length + 1));
  return {{from_vector(file.read(window.first, window.length + 1, vocab_size))},
          std::vector(window.length, true)};
}

Piece read_piece(const TeacherCache& cache, Window window, Int vocab_size) {
  Piece piece{cache.read(window.sequence, window.first, window.length + 1), {}};
  if (const Int top = std::ranges::max(piece.content.tokens.to_vector<Int>()); top >= vocab_size) {
    fail("{}: sequence {} has token {}, outside the vocabulary of {}", cache.folder().native(),
         window.sequence, top, vocab_size);
  }
  piece.labelled = taught_rows(piece.content.ids);
  piece.labelled.pop_back();
  return piece;
}

}  // namespace

Batches::Batches(TokenFile tokens, const BatchOptions& options)
    : source_(std::move(tokens)), options_(checked(options)) {
  const TokenFile& file = std::get<TokenFile>(source_);
  if (file.documents() > 0) {
    arrange(windows_of_documents(file, options, packing_.emplace()),
            file.name() + ": no document has a token that counts");
    return;
  }
  file.require_below(options.vocab_size);
  std::vector<Window> windows;
  for (Int first = 0; first + 1 < file.size(); first += options.seq_len)
    windows.push_back({0, first, std::min(options.seq_len, file.size() - 1 - first)});
  arrange(std::move(windows), file.name() + ": at least 2 tokens are needed");
}

Batches::Batches(TeacherCache cache, const BatchOptions& options)
    : source_(std::move(cache)), options_(checked(options)) {
  const TeacherCache& own = std::get<TeacherCache>(source_);
  std::vector<Window> windows;
  Packing packing{.documents = own.size()};
  for (Int sequence = 0; sequence < own.size(); ++sequence) {
    for (Int end = own.length(sequence) - 1; end > 0; end -= options.seq_len) {
      const Int first = std::max<Int>(0, end - options.seq_len);
      // As a rule the last row settles it, which saves reading the others.
      if (teaches(own, sequence, end - 1, 1) || teaches(own, sequence, first, end - first))
        windows.push_back({sequence, first, end - first});
    }
    packing.cut += own.length(sequence) - 1 > options.seq_len ? 1 : 0;
  }
  if (own.info().documents) packing_ = packing;
  arrange(std::move(windows), own.folder().native() + ": the cache has no rows to learn from");
}

void Batches::arrange(std::vector<Window> windows, const std::string& if_none) {
  if (windows.empty()) fail("{}", if_none);
  rows_ = packing_ ? Rows(windows, options_.seq_len) : Rows(std::move(windows));
  if (!packing_) return;
  Int filled = 0;
  for (Int row = 0; row < rows(); ++row) filled += rows_.length(row);
  packing_->padding = 1 - static_cast<double>(filled) / static_cast<double>(rows() * max_time());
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
    for (const Window& window : row) {
      pieces.back().push_back(std::visit(
          [&](const auto& source) { return read_piece(source, window, options_.vocab_size); },
          source_));
    }
  }
  return collate(pieces, packing_.has_value(), options_.device);
}

Batch Batches::operator[](Int number) {
  if (number < 0) fail("Batches: there is no batch {}", number);
  std::vector<std::span<const Window>> chosen(options_.batch_size);
  for (Int i = options_.first_row(number); auto& row : chosen)
    row = rows_.shuffled(i++, options_.seed);
  return read(chosen);
}

Batch Batches::in_order(Int first) const {
  if (first < 0 || first >= rows()) fail("Batches: there is no row {} among {}", first, rows());
  std::vector<std::span<const Window>> chosen(std::min(options_.batch_size, rows() - first));
  for (auto& row : chosen) row = rows_[first++];
  return read(chosen);
}

void for_each_batch(const TokenFile& tokens, Int first, Int end, const BatchOptions& options,
                    const std::function<void(const Tensor&)>& f) {
  checked(options);
  while (first < end) {
    const Int time = std::min(options.seq_len, end - first);
    const Int count = std::min(options.batch_size, (end - first) / time);
    f(moved(from_vector(tokens.read(first, count * time, options.vocab_size), {count, time}),
            options.device));
    first += count * time;
  }
}

}  // namespace fusel::data
