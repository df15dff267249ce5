#include <fusel/data/detail/pieces.h>
#include <fusel/tensor/detail/fail.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/tensor/factories.h>

#include <algorithm>

namespace fusel::data {
namespace {

/// `before` and then `x`, along their first dimension.
Tensor appended(const Tensor& before, const Tensor& x) {
  if (!x.defined()) return x;
  const Tensor both = empty(x.shape().with(0, before.size(0) + x.size(0)), x.dtype());
  alias(both, before.shape(), both.strides()).copy_(before);
  alias(both, x.shape(), both.strides(), before.numel()).copy_(x);
  return both;
}

/// Puts context before a piece. None of it counts, nor does the piece's own first token.
void prepend(const CachedSequence& context, Piece& piece) {
  for (const auto part : {&CachedSequence::tokens, &CachedSequence::ids, &CachedSequence::logprobs,
                          &CachedSequence::tail_logprob})
    piece.content.*part = appended(context.*part, piece.content.*part);
  piece.labelled.insert(piece.labelled.begin(), context.tokens.numel(), false);
}

Piece read_span(const TokenFile& file, Int sequence, Span span, Int vocab_size) {
  return piece_of(file.document(sequence, vocab_size, span.first, span.count));
}

Piece read_span(const TeacherCache& cache, Int sequence, Span span, Int /*vocab_size*/) {
  const CachedSequence content = cache.read(sequence, span.first, span.count);
  const std::vector<bool> counted = counted_tokens(content);
  return {content, {counted.begin() + 1, counted.end()}};
}

Piece read_stream(const TokenFile& file, Span span, Int vocab_size) {
  std::vector<Int> tokens = file.read(span.first, span.count, vocab_size);
  if (const std::optional<Int>& bos = file.provenance().bos_id) tokens.insert(tokens.begin(), *bos);
  return {{from_vector(tokens)}, std::vector(tokens.size() - 1, true)};
}

}  // namespace

Piece read_piece(const Source& source, const Window& window, Int vocab_size) {
  if (const auto* file = std::get_if<TokenFile>(&source); file != nullptr && file->documents() == 0)
    return read_stream(*file, window.text, vocab_size);
  const auto read = [&](Span span) {
    return std::visit(
        [&](const auto& from) { return read_span(from, window.sequence, span, vocab_size); },
        source);
  };
  Piece piece = read(window.text);
  std::fill_n(piece.labelled.begin(), std::max<Int>(0, window.overlap - 1), false);
  for (const Span context : {window.question, window.start}) {
    if (context.count > 0) prepend(read(context).content, piece);
  }
  return piece;
}

Piece piece_of(const Document& document) {
  return {{from_vector(document.tokens)}, {document.counted.begin() + 1, document.counted.end()}};
}

std::vector<bool> counted_tokens(const CachedSequence& sequence) {
  const std::vector<std::int32_t> slots = sequence.ids.to_vector<std::int32_t>();
  std::vector<bool> counted(sequence.ids.size(0));
  for (Int i = 0, k = sequence.ids.size(1); i < std::ssize(slots) - k; ++i) {
    if (slots[i] >= 0) counted[i / k + 1] = true;
  }
  return counted;
}

}  // namespace fusel::data
