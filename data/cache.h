#pragma once
// A teacher's top-k over many sequences, as a folder of safetensors shards. docs/formats.md has the
// layout.

#include <fusel/io/safetensors.h>

namespace fusel::data {

struct CacheInfo {
  std::int64_t vocab_size = 0;
  double temperature = 1;
  /// Names what the cache was made from. A writer goes on only with a cache of the same source.
  std::string source{};

  friend bool operator==(const CacheInfo&, const CacheInfo&) = default;
};

/// Row i is the teacher's distribution of token i + 1, having seen tokens 0 to i. Unused slots have
/// id -1, and a row of which the teacher says nothing has no others.
struct CachedSequence {
  Tensor tokens{};        ///< [L]
  Tensor ids{};           ///< [L, K]
  Tensor logprobs{};      ///< [L, K]
  Tensor tail_logprob{};  ///< [L]; defined for all of a cache's sequences or for none
};

/// Holds one shard in memory at a time. Each is written whole or not at all, so after an
/// interruption a new writer takes up from the last one: skip its size() sequences and add the
/// rest.
class CacheWriter {
 public:
  CacheWriter(std::filesystem::path folder, CacheInfo info, std::int64_t shard_rows = 1 << 16);

  std::int64_t size() const { return size_; }
  bool finished() const { return finished_; }

  void add(const CachedSequence& sequence);
  /// Until this is called, the cache cannot be read.
  void finish();

 private:
  void write_shard(bool last);

  std::filesystem::path folder_;
  CacheInfo info_;
  std::int64_t shard_rows_, shards_ = 0, size_ = 0, pending_rows_ = 0;
  std::vector<CachedSequence> pending_;
  bool finished_ = false, has_tails_ = false;
};

/// The shards are mapped, so a cache may be larger than memory.
class TeacherCache {
 public:
  explicit TeacherCache(const std::filesystem::path& folder);

  const CacheInfo& info() const { return info_; }
  /// Throws unless the cache suits a student of this vocabulary, trained at this temperature.
  void require(std::int64_t vocab_size, double temperature) const;

  /// The number of sequences.
  std::int64_t size() const { return std::ssize(places_); }
  std::int64_t length(std::int64_t sequence) const;
  /// Rows [first, first + count) of a sequence, checked, on the CPU. K may differ between
  /// sequences.
  CachedSequence read(std::int64_t sequence, std::int64_t first, std::int64_t count) const;
  CachedSequence read(std::int64_t sequence) const { return read(sequence, 0, length(sequence)); }

 private:
  struct Place {
    std::int64_t shard, first, length;
  };

  std::filesystem::path folder_;
  CacheInfo info_;
  std::vector<CachedSequence> shards_;
  std::vector<Place> places_;
};

}  // namespace fusel::data
