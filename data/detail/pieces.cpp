#include <fusel/data/detail/pieces.h>
#include <fusel/data/detail/shards.h>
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
  piece.content.tokens = appended(context.tokens, piece.content.tokens);
  for (const TeacherPart& part : teacher_parts)
    piece.content.*part.member = appended(context.*part.member, piece.content.*part.member);
  piece.labelled.insert(piece.labelled.begin(), context.tokens.numel(), false);
}

Piece read_span(const Source& source, Int sequence, Span span, Int vocab_size) {
  if (const auto* file = std::get_if<TokenFile>(&source))
    return piece_of(file->document(sequence, vocab_size, span.first, span.count));
  const CachedSequence content =
      std::get<TeacherCache>(source).read(sequence, span.first, span.count);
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
  Piece piece = read_span(source, window.sequence, window.text, vocab_size);
  std::fill_n(piece.labelled.begin(), std::max<Int>(0, window.overlap - 1), false);
  for (const Span context : {window.question, window.start}) {
    if (context.count > 0)
      prepend(read_span(source, window.sequence, context, vocab_size).content, piece);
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

BatchOptions checked(const BatchOptions& options) {
  if (options.rank < 0 || options.rank >= options.ranks)
    fail("Batches: there is no rank {} among {}", options.rank, options.ranks);
  if (options.batch_size >= 1 && options.seq_len >= 0) return options;
  fail("Batches: batch_size cannot be {} with seq_len {}", options.batch_size, options.seq_len);
}

Tensor moved(const Tensor& x, Device device) {
  return x.defined() && x.device() != device ? copy_of(x, x.dtype(), device) : x;
}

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
  std::vector<std::pair<const CachedSequence*, Int>> places;
  for (Int end = time; const std::vector<Piece>& row : rows) {
    for (const auto& [content, labelled] : row) {
      places.emplace_back(&content, std::ssize(labels));
      documents.push_back(std::ssize(labelled));
      const std::vector<Int> tokens = content.tokens.to_vector<Int>();
      for (std::size_t t = 0; t < labelled.size(); ++t)
        labels.push_back(labelled[t] ? tokens[t + 1] : no_label);
    }
    if (std::ssize(labels) < end) documents.push_back(end - std::ssize(labels));
    labels.resize(end, no_label);
    end += time;
  }
  const auto padded = [&](Tensor CachedSequence::* part, double padding, DType dtype) {
    const Tensor& sample = places[0].first->*part;
    if (!sample.defined()) return Tensor{};
    Int width = 0;
    for (const auto& [content, first] : places) width = std::max(width, (content->*part).size(-1));
    const Tensor all =
        full(sample.dim() == 2 ? Shape{size, time, width} : Shape{size, time}, padding, dtype);
    for (const auto& [content, first] : places) {
      const Tensor& own = content->*part;
      const Shape shape = own.shape().with(0, own.size(0) - 1);
      alias(all, shape, all.strides().without(0), first * all.stride(1))
          .copy_(alias(own, shape, own.strides()));
    }
    return moved(all, device);
  };
  return {.tokens = padded(&CachedSequence::tokens, 0, DType::i64),
          .labels = moved(from_vector(labels, {size, time}), device),
          .ids = padded(&CachedSequence::ids, -1, DType::i32),
          .logprobs = padded(&CachedSequence::logprobs, 0, DType::f32),
          .tail_logprob = padded(&CachedSequence::tail_logprob, 0, DType::f32),
          .counted = size * time - std::ranges::count(labels, no_label),
          .documents = packed ? documents : std::vector<Int>{},
          .samples = padded(&CachedSequence::samples, -1, DType::i32)};
}

}  // namespace fusel::data
