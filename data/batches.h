#pragma once
// From token files and teacher caches to the batches of a training loop.

#include <fusel/data/cache.h>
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
};

/// `time` is the length of the batch's longest window, and shorter ones are padded.
struct Batch {
  Tensor tokens{};  ///< [batch, time]
  Tensor labels{};  ///< [batch, time]: each next token, or -100 where a row does not count
  /// From a cache, these make a TopK. They are [batch, time, K], and [batch, time] or undefined.
  Tensor ids{}, logprobs{}, tail_logprob{};
  std::int64_t counted = 0;  ///< the rows that have a label
};

/// Windows of up to seq_len rows, shuffled anew on each pass, without end. A batch depends on its
/// number alone, so a run resumes exactly.
class Batches {
 public:
  Batches(TokenFile tokens, const BatchOptions& options);
  /// A row of which the teacher says nothing does not count. A long sequence is cut from its end,
  /// where a response is, so that the response keeps as much of its prompt as fits.
  Batches(TeacherCache cache, const BatchOptions& options);

  /// The number of windows in a pass.
  std::int64_t windows() const { return std::ssize(windows_); }
  /// The rows of the longest window.
  std::int64_t max_time() const;

  Batch operator[](std::int64_t number);

 private:
  struct Window {
    std::int64_t sequence, first, rows;
  };

  Window window(std::int64_t number);
  CachedSequence read(Window window) const;

  std::variant<TokenFile, TeacherCache> source_;
  BatchOptions options_;
  std::vector<Window> windows_;
  std::vector<std::int64_t> order_;
  std::int64_t pass_ = -1;
};

/// Calls f with the consecutive windows of seq_len that cover tokens [first, end), as a [batch,
/// time] tensor at a time. The last window may be shorter, and then comes alone.
void for_each_batch(const TokenFile& tokens, std::int64_t first, std::int64_t end,
                    const BatchOptions& options, const std::function<void(const Tensor&)>& f);

}  // namespace fusel::data
