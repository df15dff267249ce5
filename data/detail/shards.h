#pragma once
// The shards of a teacher cache, as its reader and its writer both find them.

#include <fusel/data/cache.h>
#include <fusel/io/detail/archive.h>

#include <mutex>

namespace fusel::data {

struct Shard {
  CacheInfo info;
  CachedSequence rows;       // These are all its sequences, end to end.
  std::vector<Int> offsets;  // These say where each starts, and where the last ends.
  bool last = false;
  Files files{};
  std::string checksum{};
  std::string previous{};  // This is the checksum of the shard before, if it is known.
  FileStamp stamp{};
};

std::filesystem::path shard_path(const std::filesystem::path& folder, Int number);
Shard load_shard(const std::filesystem::path& folder, Int number, Verify verify);
void save_shard(const std::filesystem::path& folder, Int number, const Shard& shard);

void check_info(const CacheInfo& info);
void check_shapes(const CachedSequence& sequence);
/// `first` is the number that the first row has in a message.
void check_values(const CachedSequence& sequence, Int vocab_size, Int first);

/// The shards that a folder has, up to the last one or the first gap. Each is verified once here.
class Shards {
 public:
  explicit Shards(std::filesystem::path path);

  Int size() const { return std::ssize(checksums_); }
  Int sequences() const { return std::ssize(places_); }
  Int length(Int sequence) const;
  CachedSequence read(Int sequence, Int first, Int count) const;
  std::string checksum() const;
  std::string last_checksum() const { return checksums_.empty() ? "" : checksums_.back(); }

  std::filesystem::path folder;
  CacheInfo info;
  Files files;
  bool finished = false, has_tails = false;
  Int largest_token = 0;

 private:
  struct Place {
    Int shard, first, length;
  };
  struct Mapped {
    Int shard = -1;
    CachedSequence rows;
  };

  CachedSequence rows_of(Int shard) const;

  std::vector<Place> places_;
  std::vector<std::string> checksums_;
  std::vector<FileStamp> stamps_;
  // Linux allows a process 65,530 mappings, so shards take turns in this table.
  mutable std::vector<Mapped> mapped_ = std::vector<Mapped>(4096);
  mutable std::mutex mutex_;
};

}  // namespace fusel::data
