#pragma once

#include <fusel/tensor/tensor.h>

#include <filesystem>
#include <optional>

namespace fusel::data {

/// How a file from fusel-prepare names the tokenizer that made it.
struct TokenizerMark {
  std::string name;
  /// Ids from here on are added tokens, in which two tokenizers may differ.
  std::int64_t base_size = 0;
  /// The hash of a line "ID TOKEN\n" for each id below base_size that the file uses, in order.
  std::string hash;
};

/// A conversation or a text that stands alone.
struct Document {
  std::vector<std::int64_t> tokens{};
  /// Whether each token is to be predicted. The first one never is.
  std::vector<bool> counted{};

  /// Where the last run of counted tokens starts. If none is counted, this is the length.
  std::int64_t last_turn() const;
};

/// A file of token ids. It is either the documents of `fusel-prepare --data`, or one stream:
/// llm.c's with its header, NumPy's .npy, or bare ids as nanoGPT and tofile() write them. It is
/// mapped, so it may be larger than memory.
class TokenFile {
 public:
  /// `bits` is the width of bare ids: 16, 32 or 64. Without it they have 16, and a file that looks
  /// like anything else is refused. A file with a checksum is read once, to verify that.
  explicit TokenFile(const std::filesystem::path& path, std::optional<int> bits = {});

  const std::string& name() const { return name_; }
  std::int64_t size() const { return size_; }
  const std::optional<TokenizerMark>& tokenizer() const { return tokenizer_; }
  /// A hash of the ids as they are stored, and of the documents' bounds and counted tokens.
  std::string checksum() const;

  /// The number of documents, which is 0 for a stream.
  std::int64_t documents() const { return offsets_.defined() ? offsets_.numel() - 1 : 0; }
  /// How many of the first documents it takes to reach this many tokens, or else all.
  std::int64_t documents_for(std::int64_t tokens) const;
  /// A document, or up to `count` of its tokens from `first` on. They are checked as by read().
  Document document(std::int64_t number, std::int64_t vocab_size, std::int64_t first = 0,
                    std::int64_t count = INT64_MAX) const;

  /// Throws, naming the position, at a token that is not in [0, vocab_size).
  std::vector<std::int64_t> read(std::int64_t first, std::int64_t count,
                                 std::int64_t vocab_size) const;
  /// The same check of the whole file.
  void require_below(std::int64_t vocab_size) const;

 private:
  void open_documents();

  std::string name_;
  std::shared_ptr<const char> tokens_;
  std::int64_t size_ = 0;
  int bytes_ = 2;
  bool signed_ = false;
  std::optional<TokenizerMark> tokenizer_;
  Tensor ids_, offsets_, counted_;  // Only a file of documents has these.
};

}  // namespace fusel::data
