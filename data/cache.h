#pragma once
// A teacher's top-k over many sequences, as a folder of safetensors shards. docs/formats.md has the
// layout.

#include <fusel/io/safetensors.h>

#include <optional>

namespace fusel::data {

class Shards;

struct CacheInfo {
  std::int64_t vocab_size = 0;
  double temperature = 1;
  /// Names what the cache was made from. A writer goes on only with a cache of the same source.
  std::string source{};
  /// Whether its sequences are documents, which Batches packs into rows.
  bool documents = false;

  friend bool operator==(const CacheInfo&, const CacheInfo&) = default;
};

/// Row i is the teacher's distribution of token i + 1, having seen tokens 0 to i. Unused slots have
/// id -1, and a row of which the teacher says nothing has no others.
struct CachedSequence {
  Tensor tokens{};        ///< [L]
  Tensor ids{};           ///< [L, K]
  Tensor logprobs{};      ///< [L, K]
  Tensor tail_logprob{};  ///< [L]; defined for all of a cache's sequences or for none
  /// That of the log-probabilities, if it is known. A cache of another one refuses them.
  std::optional<double> temperature{};
  Tensor samples{};  ///< [L, M], as in TopK; defined for all sequences or for none
};

/// What the cache in a folder was made from, even if it is unfinished. Nothing if there is none.
std::optional<CacheInfo> cache_info(const std::filesystem::path& folder);

/// Holds one shard in memory at a time. Each is written whole or not at all, so after an
/// interruption a new writer takes up from the last one: skip its size() sequences and add the
/// rest. Until it has finished, a second writer of the same folder is refused.
class CacheWriter {
 public:
  /// `teacher_files`, such as the tokenizer's, travel with the cache.
  CacheWriter(std::filesystem::path folder, CacheInfo info, std::int64_t shard_rows = 1 << 16,
              Files teacher_files = {});

  std::int64_t size() const { return size_; }
  bool finished() const { return finished_; }

  /// Whether one of the sequences that an earlier writer has left is equal to `sequence`.
  bool holds(std::int64_t number, const CachedSequence& sequence) const;

  void add(const CachedSequence& sequence);
  /// Until this is called, the cache cannot be read.
  void finish();

 private:
  void write_shard(bool last);

  std::filesystem::path folder_;
  CacheInfo info_;
  std::int64_t shard_rows_, shards_ = 0, size_ = 0, pending_rows_ = 0, samples_ = 0;
  std::vector<CachedSequence> pending_;
  bool finished_ = false, has_tails_ = false;
  Files unwritten_files_;
  std::shared_ptr<const Shards> stored_;
  std::shared_ptr<void> lock_;
};

/// Opening a cache reads it once, to verify its checksums. The shards are mapped, so it may be
/// larger than memory.
class TeacherCache {
 public:
  explicit TeacherCache(const std::filesystem::path& folder);

  const std::filesystem::path& folder() const;
  const CacheInfo& info() const;
  const Files& teacher_files() const;
  /// Throws if one of its tokens is not below `vocab_size`. The teacher's ids may be.
  void require_below(std::int64_t vocab_size) const;
  /// A hash of all that the cache holds.
  std::string checksum() const;
  /// Throws unless the cache suits a student of this vocabulary, trained at this temperature.
  void require(std::int64_t vocab_size, double temperature) const;

  /// The number of sequences.
  std::int64_t size() const;
  std::int64_t length(std::int64_t sequence) const;
  /// Rows [first, first + count) of a sequence, checked, on the CPU. K may differ between
  /// sequences.
  CachedSequence read(std::int64_t sequence, std::int64_t first, std::int64_t count) const;
  CachedSequence read(std::int64_t sequence) const { return read(sequence, 0, length(sequence)); }

 private:
  std::shared_ptr<const Shards> shards_;
};

}  // namespace fusel::data
