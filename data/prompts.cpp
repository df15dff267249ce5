#include <fusel/data/detail/pieces.h>
#include <fusel/data/prompts.h>
#include <fusel/tensor/detail/fail.h>

namespace fusel::data {

void require_prompts(const TokenFile& file) {
  if (file.documents() > 0) return;
  fail("{}: this is one stream, which has no prompts; make documents with fusel-prepare --data",
       file.name());
}

Prompts::Prompts(TokenFile documents, Int max_new_tokens, const BatchOptions& options)
    : file_(std::move(documents)), options_(checked(options)) {
  require_prompts(file_);
  if (max_new_tokens < 1 || max_new_tokens >= options.seq_len) {
    fail("Prompts: max_new_tokens is {}, but must be positive and leave room in seq_len {}",
         max_new_tokens, options.seq_len);
  }
  std::vector<Window> windows;
  for (Int number = 0; number < file_.documents(); ++number) {
    const Int length = std::ssize(file_.prompt(number, options.vocab_size)) + max_new_tokens;
    if (length <= options.seq_len + 1) windows.push_back({number, {0, length}});
  }
  left_out_ = file_.documents() - std::ssize(windows);
  if (windows.empty()) {
    fail("{}: no prompt leaves room for {} new tokens in a row of {}", file_.name(), max_new_tokens,
         options.seq_len);
  }
  rows_ = Rows(windows, options.seq_len);
}

std::vector<std::vector<Int>> Prompts::shuffled(Int first, Int count) {
  std::vector<std::vector<Int>> prompts;
  for (Int row = first; row < first + count; ++row) {
    for (const Window& window : rows_.shuffled(row, options_.seed))
      prompts.push_back(file_.prompt(window.sequence, options_.vocab_size));
  }
  return prompts;
}

Int Prompts::count_in(Int first, Int count) {
  Int prompts = 0;
  for (Int row = first; row < first + count; ++row)
    prompts += std::ssize(rows_.shuffled(row, options_.seed));
  return prompts;
}

}  // namespace fusel::data
