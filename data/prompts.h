#pragma once

#include <fusel/data/batches.h>

namespace fusel::data {

/// What a model is to continue in on-policy training: each document's prompt(). A row has as many
/// as fill it once each has max_new_tokens more, and a prompt that leaves no room for those is left
/// out. The rows are shuffled as those of Batches are.
class Prompts {
 public:
  Prompts(TokenFile documents, std::int64_t max_new_tokens, const BatchOptions& options);

  /// The number of rows in a pass.
  std::int64_t rows() const { return rows_.size(); }
  /// The number of positions in a pass, if no answer ends early.
  std::int64_t positions() const { return rows_.positions(); }
  std::int64_t left_out() const { return left_out_; }

  /// The prompts of `count` rows of the endless order.
  std::vector<std::vector<std::int64_t>> shuffled(std::int64_t first, std::int64_t count);
  /// The number of those.
  std::int64_t count_in(std::int64_t first, std::int64_t count);

 private:
  TokenFile file_;
  BatchOptions options_;
  Rows rows_;
  std::int64_t left_out_ = 0;
};

/// Throws at a stream.
void require_prompts(const TokenFile& file);

}  // namespace fusel::data
