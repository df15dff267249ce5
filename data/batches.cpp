#include <fusel/data/batches.h>
#include <fusel/tensor/detail/fail.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/tensor/factories.h>

#include <algorithm>
#include <numeric>
#include <random>

namespace fusel::data {
namespace {

using Int = std::int64_t;
constexpr Int no_label = -100;

BatchOptions checked(const BatchOptions& options) {
  if (options.batch_size >= 1 && options.seq_len >= 1) return options;
  fail("Batches: batch_size is {} and seq_len {}, but both must be at least 1", options.batch_size,
       options.seq_len);
}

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

Tensor moved(const Tensor& x, Device device) {
  return x.defined() && x.device() != device ? copy_of(x, x.dtype(), device) : x;
}

}  // namespace

Batches::Batches(TokenFile tokens, const BatchOptions& options)
    : source_(std::move(tokens)), options_(checked(options)) {
  const TokenFile& file = std::get<TokenFile>(source_);
  file.require_below(options.vocab_size);
  for (Int first = 0; first + 1 < file.size(); first += options.seq_len)
    windows_.push_back({0, first, std::min(options.seq_len, file.size() - 1 - first)});
  if (windows_.empty()) fail("{}: at least 2 tokens are needed", file.name());
}

Batches::Batches(TeacherCache cache, const BatchOptions& options)
    : source_(std::move(cache)), options_(checked(options)) {
  const TeacherCache& own = std::get<TeacherCache>(source_);
  for (Int sequence = 0; sequence < own.size(); ++sequence) {
    for (Int end = own.length(sequence) - 1; end > 0; end -= options.seq_len) {
      const Int first = std::max<Int>(0, end - options.seq_len);
      // As a rule the last row settles it, which saves reading the others.
      if (teaches(own, sequence, end - 1, 1) || teaches(own, sequence, first, end - first))
        windows_.push_back({sequence, first, end - first});
    }
  }
  if (windows_.empty()) fail("{}: the cache has no rows to learn from", own.folder().native());
}

Int Batches::max_time() const { return std::ranges::max(windows_, {}, &Window::rows).rows; }

Batches::Window Batches::window(Int number) {
  if (pass_ != number / windows()) {
    pass_ = number / windows();
    order_.resize(windows());
    std::iota(order_.begin(), order_.end(), 0);
    // The order of std::shuffle differs between standard libraries, and a resumed run's must not.
    std::mt19937_64 random(options_.seed * 1000003 + pass_);
    for (Int i = windows() - 1; i > 0; --i) std::swap(order_[i], order_[random() % (i + 1)]);
  }
  return windows_[order_[number % windows()]];
}

/// The result has one row more than the window, whose token is the last label.
CachedSequence Batches::read(Window window) const {
  if (const auto* file = std::get_if<TokenFile>(&source_))
    return {from_vector(file->read(window.first, window.rows + 1, options_.vocab_size))};
  const auto& cache = std::get<TeacherCache>(source_);
  CachedSequence piece = cache.read(window.sequence, window.first, window.rows + 1);
  if (const Int top = std::ranges::max(piece.tokens.to_vector<Int>()); top >= options_.vocab_size) {
    fail("{}: sequence {} has token {}, outside the vocabulary of {}", cache.folder().native(),
         window.sequence, top, options_.vocab_size);
  }
  return piece;
}

Batch Batches::operator[](Int number) {
  if (number < 0) fail("Batches: there is no batch {}", number);
  const Int size = options_.batch_size;
  std::vector<CachedSequence> pieces;
  Int time = 0, k = 0;
  for (Int i = 0; i < size; ++i) {
    const CachedSequence& piece = pieces.emplace_back(read(window(number * size + i)));
    time = std::max(time, piece.tokens.numel() - 1);
    if (piece.ids.defined()) k = std::max(k, piece.ids.size(1));
  }

  std::vector<Int> labels(size * time, no_label);
  for (Int i = 0; i < size; ++i) {
    const std::vector<Int> tokens = pieces[i].tokens.to_vector<Int>();
    const auto taught =
        pieces[i].ids.defined() ? taught_rows(pieces[i].ids) : std::vector(tokens.size(), true);
    for (Int t = 0; t + 1 < std::ssize(tokens); ++t) {
      if (taught[t]) labels[i * time + t] = tokens[t + 1];
    }
  }
  const auto padded = [&](Tensor CachedSequence::* part, double padding, DType dtype) {
    if (!(pieces[0].*part).defined()) return Tensor{};
    const Shape rows{size, time};
    const Tensor all =
        full((pieces[0].*part).dim() == 2 ? rows.appending(k) : rows, padding, dtype);
    for (Int i = 0; i < size; ++i) {
      const Tensor& own = pieces[i].*part;
      const Shape shape = own.shape().with(0, own.size(0) - 1);
      alias(all, shape, all.strides().without(0), i * all.stride(0))
          .copy_(alias(own, shape, own.strides()));
    }
    return moved(all, options_.device);
  };
  return {.tokens = padded(&CachedSequence::tokens, 0, DType::i64),
          .labels = moved(from_vector(labels, {size, time}), options_.device),
          .ids = padded(&CachedSequence::ids, -1, DType::i32),
          .logprobs = padded(&CachedSequence::logprobs, 0, DType::f32),
          .tail_logprob = padded(&CachedSequence::tail_logprob, 0, DType::f32),
          .counted = size * time - std::ranges::count(labels, no_label)};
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
