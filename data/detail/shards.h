#pragma once
// The shards of a teacher cache, as its reader and its writer both find them.

#include <fusel/data/cache.h>
#include <fusel/io/detail/archive.h>

#include <mutex>

namespace fusel::data {

struct Shard {
  CacheInfo info;
  CachedSequence rows;                // These are all its sequences, end to end.
  std::vector<std::int64_t> offsets;  // These say where each starts, and where the last ends.
  bool last = false;
  Files files{};
  std::string checksum{};
  std::string previous{};  // This is the checksum of the shard before, if it is known.
  FileStamp stamp{};
};

std::filesystem::path shard_path(const std::filesystem::path& folder, std::int64_t number);
Shard load_shard(const std::filesystem::path& folder, std::int64_t number, Verify verify);
void save_shard(const std::filesystem::path& folder, std::int64_t number, const Shard& shard);

void check_info(const CacheInfo& info);
void check_shapes(const CachedSequence& sequence);
/// `first` is the number that the first row has in a message.
void check_values(const CachedSequence& sequence, std::int64_t vocab_size, std::int64_t first);

/// The shards that a folder has, up to the last one or the first gap. Each is verified once here.
class Shards {
 public:
  explicit Shards(std::filesystem::path path);

  std::int64_t size() const { return std::ssize(checksums_); }
  std::int64_t sequences() const { return std::ssize(places_); }
  std::int64_t length(std::int64_t sequence) const;
  CachedSequence read(std::int64_t sequence, std::int64_t first, std::int64_t count) const;
  std::string checksum() const;
  std::string last_checksum() const { return checksums_.empty() ? "" : checksums_.back(); }

  std::filesystem::path folder;
  CacheInfo info;
  Files files;
  bool finished = false, has_tails = false;
  std::int64_t largest_token = 0;

 private:
  struct Place {
    std::int64_t shard, first, length;
  };
  struct Mapped {
    std::int64_t shard = -1;
    CachedSequence rows;
  };

  CachedSequence rows_of(std::int64_t shard) const;

  std::vector<Place> places_;
  std::vector<std::string> checksums_;
  std::vector<FileStamp> stamps_;
  // Linux allows a process 65,530 mappings, so shards take turns in this table.
  mutable std::vector<Mapped> mapped_ = std::vector<Mapped>(4096);
  mutable std::mutex mutex_;
};

}  // namespace fusel::data
