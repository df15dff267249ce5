#pragma once

#include <fusel/tensor/tensor.h>

#include <filesystem>

namespace fusel::data {

/// A file of token ids: llm.c's, with its header and 16 or 32 bits, or nanoGPT's, with bare 16
/// bits. It is mapped, so it may be larger than memory.
class TokenFile {
 public:
  explicit TokenFile(const std::filesystem::path& path);

  std::int64_t size() const { return size_; }
  /// Throws, naming the position, at a token that is not below `vocab_size`.
  std::vector<std::int64_t> read(std::int64_t first, std::int64_t count,
                                 std::int64_t vocab_size) const;
  /// The same check of the whole file.
  void require_below(std::int64_t vocab_size) const;

 private:
  std::string name_;
  std::shared_ptr<const char> tokens_;
  std::int64_t size_ = 0;
  int width_ = 2;
};

}  // namespace fusel::data
