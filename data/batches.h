#pragma once
// From token files and teacher caches to the batches of a training loop.

#include <fusel/data/cache.h>
#include <fusel/data/rows.h>
#include <fusel/data/tokens.h>

#include <functional>
#include <variant>

namespace fusel::data {

struct BatchOptions {
  std::int64_t batch_size = 8, seq_len = 512;
  /// A token that is not below this is an error.
  std::int64_t vocab_size = INT32_MAX;
  std::uint64_t seed = 0;
  Device device{};
  /// Of a file of documents, only those that start within this many tokens are used.
  std::int64_t max_tokens = INT64_MAX;
  /// A shuffled batch has ranks × batch_size rows, of which this rank gets its own batch_size.
  int rank = 0, ranks = 1;

  /// The number of this rank's first row in a batch, counted through all passes.
  std::int64_t first_row(std::int64_t batch) const { return (batch * ranks + rank) * batch_size; }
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
};

/// What packing did to the documents.
struct Packing {
  std::int64_t documents = 0;
  std::int64_t cut = 0;        ///< those that were too long for a row
  std::int64_t uncounted = 0;  ///< those that were left out, as they have nothing to count
  double padding = 0;          ///< its share of the rows
};

/// Rows of up to seq_len positions. A row is a window of a stream or of a cached sequence, or it is
/// packed with documents. A long sequence or document is cut from its end, where a response is, so
/// that the response keeps as much of its prompt as fits.
class Batches {
 public:
  Batches(TokenFile tokens, const BatchOptions& options);
  /// A position of which the teacher says nothing does not count.
  Batches(TeacherCache cache, const BatchOptions& options);

  /// The number of rows in a pass.
  std::int64_t rows() const { return rows_.size(); }
  /// The length of the longest row.
  std::int64_t max_time() const;
  /// It is unset unless the rows are packed.
  const std::optional<Packing>& packing() const { return packing_; }

  /// The rows are shuffled anew on each pass, without end. A batch depends on its number alone, so
  /// a run resumes exactly.
  Batch operator[](std::int64_t number);
  /// Up to batch_size rows from row `first` on, unshuffled.
  Batch in_order(std::int64_t first) const;

 private:
  void arrange(std::vector<Window> windows, const std::string& if_none);
  Batch read(const std::vector<std::span<const Window>>& rows) const;

  std::variant<TokenFile, TeacherCache> source_;
  BatchOptions options_;
  Rows rows_;
  std::optional<Packing> packing_;
};

/// Packs documents of 2 to seq_len + 1 tokens into as many rows as they need.
Batch pack(const std::vector<Document>& documents, const BatchOptions& options);

/// What a model is to continue in on-policy training: each document up to its last_turn(). A batch
/// has as many as fill batch_size rows once each has max_new_tokens more. A prompt that leaves no
/// room for those loses its start. They are shuffled as the rows of Batches are.
class Prompts {
 public:
  Prompts(TokenFile documents, std::int64_t max_new_tokens, const BatchOptions& options);

  std::vector<std::vector<std::int64_t>> operator[](std::int64_t number);
  /// The number of prompts in rows [first, end), which are counted as by first_row().
  std::int64_t count(std::int64_t first, std::int64_t end);
  /// How many documents have only their first token before their last turn.
  std::int64_t missing() const { return missing_; }

 private:
  TokenFile file_;
  std::int64_t max_new_tokens_, missing_ = 0;
  BatchOptions options_;
  Rows rows_;
};

/// Calls f with the consecutive windows of seq_len that cover tokens [first, end), as a [batch,
/// time] tensor at a time. The last window may be shorter, and then comes alone.
void for_each_batch(const TokenFile& tokens, std::int64_t first, std::int64_t end,
                    const BatchOptions& options, const std::function<void(const Tensor&)>& f);

}  // namespace fusel::data
