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

/// A file of token ids: llm.c's with its header, NumPy's .npy, or bare ids as nanoGPT and tofile()
/// write them. It is mapped, so it may be larger than memory.
class TokenFile {
 public:
  /// `bits` is the width of bare ids: 16, 32 or 64. Without it they have 16, and a file that looks
  /// like anything else is refused. A file with a checksum is read once, to verify that.
  explicit TokenFile(const std::filesystem::path& path, std::optional<int> bits = {});

  const std::string& name() const { return name_; }
  std::int64_t size() const { return size_; }
  const std::optional<TokenizerMark>& tokenizer() const { return tokenizer_; }
  /// A hash of the ids as they are stored.
  std::string checksum() const;

  /// Throws, naming the position, at a token that is not in [0, vocab_size).
  std::vector<std::int64_t> read(std::int64_t first, std::int64_t count,
                                 std::int64_t vocab_size) const;
  /// The same check of the whole file.
  void require_below(std::int64_t vocab_size) const;

 private:
  std::string name_;
  std::shared_ptr<const char> tokens_;
  std::int64_t size_ = 0;
  int bytes_ = 2;
  bool signed_ = false;
  std::optional<TokenizerMark> tokenizer_;
};

}  // namespace fusel::data
