// The prompts that a model continues, and the batch that its continuations make.

#include <fusel/data/detail/collate.h>
#include <fusel/tensor/detail/fail.h>

namespace fusel::data {

using Int = std::int64_t;

Prompts::Prompts(TokenFile documents, Int max_new_tokens, const BatchOptions& options)
    : file_(std::move(documents)), max_new_tokens_(max_new_tokens), options_(checked(options)) {
  if (file_.documents() == 0)
    fail("{}: this is one stream, which has no prompts; make documents with fusel-prepare --data",
         file_.name());
  if (max_new_tokens < 1 || max_new_tokens >= options.seq_len) {
    fail("Prompts: max_new_tokens is {}, but must be positive and leave room in seq_len {}",
         max_new_tokens, options.seq_len);
  }
  // A window has the prompt and all new tokens but the last, which is only a label.
  std::vector<Window> windows;
  for (Int number = 0; number < file_.documents(); ++number) {
    const Int length = file_.document(number, options.vocab_size).last_turn();
    if (length == 1) ++missing_;
    const Int end = length + max_new_tokens - 1;
    const Int first = std::max<Int>(0, end - options.seq_len);
    windows.push_back({number, first, end - first});
  }
  rows_ = Rows(windows, options.seq_len);
}

std::vector<std::vector<Int>> Prompts::operator[](Int number) {
  if (number < 0) fail("Prompts: there is no batch {}", number);
  std::vector<std::vector<Int>> prompts;
  for (Int i = 0; i < options_.batch_size; ++i) {
    for (const Window& window : rows_.shuffled(options_.first_row(number) + i, options_.seed)) {
      const Int length = window.length - max_new_tokens_ + 1;
      prompts.push_back(
          file_.document(window.sequence, options_.vocab_size, window.first, length).tokens);
    }
  }
  return prompts;
}

Int Prompts::count(Int first, Int end) {
  Int prompts = 0;
  for (Int row = first; row < end; ++row) prompts += std::ssize(rows_.shuffled(row, options_.seed));
  return prompts;
}

Batch pack(const std::vector<Document>& documents, const BatchOptions& options) {
  if (documents.empty()) fail("pack: there are no documents");
  std::vector<Window> windows;
  for (const auto& [tokens, counted] : documents) {
    const Int number = std::ssize(windows), length = std::ssize(tokens) - 1;
    if (length < 1 || length > options.seq_len || counted.size() != tokens.size()) {
      fail("pack: document {} has {} tokens and {} flags, but needs 2 to {} of both", number,
           tokens.size(), counted.size(), options.seq_len + 1);
    }
    windows.push_back({number, 0, length});
  }
  const Rows rows(windows, options.seq_len);
  std::vector<std::vector<Piece>> pieces(rows.size());
  for (Int row = 0; row < rows.size(); ++row) {
    for (const Window& window : rows[row])
      pieces[row].push_back(piece_of(documents[window.sequence]));
  }
  return collate(pieces, true, options.device);
}

}  // namespace fusel::data
