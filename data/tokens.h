#pragma once

#include <fusel/io/safetensors.h>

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

/// What a file from fusel-prepare says of how it was made. Other files say nothing.
struct Provenance {
  std::optional<TokenizerMark> mark{};
  Files tokenizer_files{};               ///< with the chat template, as `transformers` reads them
  std::vector<std::int64_t> stop_ids{};  ///< which end a turn or a text
  std::optional<std::int64_t> bos_id{};  ///< which is not in a stream, but starts each window
};

/// A conversation or a text that stands alone.
struct Document {
  std::vector<std::int64_t> tokens{};
  /// Whether each token is to be predicted. The first one never is.
  std::vector<bool> counted{};
};

/// A file of token ids. It is either the documents of `fusel-prepare --data`, or one stream:
/// llm.c's with its header, NumPy's .npy, or bare ids as nanoGPT and tofile() write them. It is
/// mapped, so it may be larger than memory. Once somebody has written to it, reading throws.
class TokenFile {
 public:
  /// `bits` is the width of bare ids: 16, 32 or 64. Without it they have 16, and a file that looks
  /// like anything else is refused. A file with a checksum is read once, to verify that.
  explicit TokenFile(const std::filesystem::path& path, std::optional<int> bits = {});

  const std::string& name() const;
  std::int64_t size() const;
  const Provenance& provenance() const;
  /// A hash of all that decides the batches and the prompts.
  std::string checksum() const;

  /// Throws, naming the position, at a token that is not in [0, vocab_size).
  std::vector<std::int64_t> read(std::int64_t first, std::int64_t count,
                                 std::int64_t vocab_size) const;
  /// The same check of the whole file.
  void require_below(std::int64_t vocab_size) const;

  /// The number of documents, which is 0 for a stream.
  std::int64_t documents() const;
  std::int64_t length(std::int64_t number) const;
  /// A document, or up to `count` of its tokens from `first` on. They are checked as by read().
  Document document(std::int64_t number, std::int64_t vocab_size, std::int64_t first = 0,
                    std::int64_t count = INT64_MAX) const;
  std::vector<bool> counted(std::int64_t number) const;
  /// What a model is given to write a document's last turn, or to answer the question that it ends
  /// in. A plain text has only its first token for that.
  std::vector<std::int64_t> prompt(std::int64_t number, std::int64_t vocab_size) const;
  /// The `id` of the record that a document was made from, as JSON. It is empty if there was none.
  std::string record_id(std::int64_t number) const;

 private:
  struct Content;
  std::shared_ptr<const Content> content_;
};

}  // namespace fusel::data
