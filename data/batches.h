#pragma once
// From token files and teacher caches to the batches of a training loop.

#include <fusel/data/cache.h>
#include <fusel/data/rows.h>
#include <fusel/data/tokens.h>

#include <variant>

namespace fusel::data {

using Source = std::variant<TokenFile, TeacherCache>;

/// The path of the file or the folder.
std::string name_of(const Source& source);

/// The number of documents, or of cached sequences.
std::int64_t documents_in(const Source& source);
/// One of those, whole. A cached token counts if the teacher says anything of it.
Document document_in(const Source& source, std::int64_t number);

/// No row is longer than this, unless it is asked to be.
inline constexpr std::int64_t longest_default_row = 16384;

/// A length of rows that holds the longest document or cached sequence among those that start
/// within `max_tokens`, up to longest_default_row. For a stream it is 512.
std::int64_t default_seq_len(const Source& source, std::int64_t max_tokens = INT64_MAX);

struct BatchOptions {
  std::int64_t batch_size = 8;
  std::int64_t seq_len = 0;  ///< the most positions in a row; 0 takes default_seq_len()
  /// A token that is not below this is an error.
  std::int64_t vocab_size = INT32_MAX;
  std::uint64_t seed = 0;
  Device device{};
  /// Only this many tokens of a stream are used, or the sequences that start within them.
  std::int64_t max_tokens = INT64_MAX;
  /// A shuffled batch has ranks × batch_size rows, of which this rank gets its own batch_size.
  int rank = 0, ranks = 1;
  /// Cuts a stream into windows of seq_len tokens that share none, as is usual for a perplexity.
  /// Otherwise a window's last label is the next window's first token.
  bool disjoint = false;
};

/// `time` is the length of the batch's longest row, and shorter ones are padded.
struct Batch {
  Tensor tokens{};  ///< [batch, time]
  Tensor labels{};  ///< [batch, time]: each next token, or -100 where a position does not count
  /// From a cache, these make a TopK. They are [batch, time, K], and [batch, time] or undefined.
  Tensor ids{}, logprobs{}, tail_logprob{};
  std::int64_t counted = 0;  ///< the positions that have a label
  /// For Decoder::head(), if the rows are packed. A row's padding is a document too.
  std::vector<std::int64_t> documents{};
  std::optional<double> temperature{};  ///< the cache's, for the TopK
  /// Whether the model wrote the answers. It is set in a run that has such steps.
  std::optional<bool> on_policy{};
  Tensor samples{};  ///< [batch, time, M], for the TopK, if the cache has them
  /// If the model wrote them, the number of answers, and of those that end in a stop token.
  std::int64_t answers = 0, stopped = 0;
};

/// What became of the documents, or of a cache's sequences.
struct Packing {
  std::int64_t documents = 0;
  std::int64_t cut = 0;        ///< those that were too long for a row
  std::int64_t uncounted = 0;  ///< those that were left out, as they have nothing to count
  std::int64_t left_out = 0;   ///< those with an answer for which its prompt leaves no room
  double padding = 0;          ///< its share of the rows
};

/// Rows of up to seq_len positions. A row is a window of a stream or of a cached sequence, or it is
/// packed with documents. A long document or sequence is cut as by cut_into_windows().
class Batches {
 public:
  /// In a cache, a position of which the teacher says nothing does not count.
  Batches(Source source, const BatchOptions& options);

  const Source& source() const { return source_; }
  std::int64_t batch_size() const { return options_.batch_size; }
  /// The number of rows in a pass.
  std::int64_t rows() const { return rows_.size(); }
  /// The number of positions in a pass, without padding.
  std::int64_t positions() const { return rows_.positions(); }
  /// The length of the longest row.
  std::int64_t max_time() const;
  /// It is unset for a stream.
  const std::optional<Packing>& packing() const { return packing_; }

  /// The rows are shuffled anew on each pass, without end. A batch depends on its number alone, so
  /// a run resumes exactly.
  Batch operator[](std::int64_t number);
  /// Any `count` rows of that endless order.
  Batch shuffled(std::int64_t first, std::int64_t count);
  /// Up to `count` rows from row `first` on, unshuffled. Without a count, up to batch_size.
  Batch in_order(std::int64_t first, std::optional<std::int64_t> count = {}) const;

 private:
  Batch read(const std::vector<std::span<const Window>>& rows) const;

  Source source_;
  BatchOptions options_;
  Rows rows_;
  bool packed_;
  std::optional<Packing> packing_;
};

/// Packs documents of 2 to seq_len + 1 tokens into as many rows as they need.
Batch pack(const std::vector<Document>& documents, const BatchOptions& options);

}  // namespace fusel::data
