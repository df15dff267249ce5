#pragma once
// The shards of a teacher cache, as its reader and its writer both find them.

#include <fusel/data/cache.h>
#include <fusel/io/detail/archive.h>

#include <limits>

namespace fusel::data {

/// The tensors that say what the teacher thinks of a row, each with its value where it says
/// nothing.
struct TeacherPart {
  const char* name;
  Tensor CachedSequence::* member;
  DType dtype;
  double blank;
};
inline constexpr std::array teacher_parts{
    TeacherPart{"ids", &CachedSequence::ids, DType::i32, -1},
    TeacherPart{"logprobs", &CachedSequence::logprobs, DType::f32,
                -std::numeric_limits<double>::infinity()},
    TeacherPart{"tail_logprob", &CachedSequence::tail_logprob, DType::f32, 0},
    TeacherPart{"samples", &CachedSequence::samples, DType::i32, -1}};

/// Sequences end to end. All their tokens are there, but only those rows that have an id.
struct StoredRows {
  /// `k` is at least that of each sequence.
  static StoredRows of(const std::vector<CachedSequence>& sequences, Int k);
  /// Copies of rows [first, first + count), with the blank ones.
  CachedSequence read(Int first, Int count) const;
  StateDict tensors() const;
  Int samples() const { return parts.samples.defined() ? parts.samples.size(1) : 0; }

  /// Rows [first, first + count) of the tokens are rows from `stored` on of the other parts.
  struct Run {
    Int first, count, stored;
  };
  CachedSequence parts;
  std::vector<Run> runs;
};

struct Shard {
  CacheInfo info;
  StoredRows rows;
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
/// The teacher's parts have as many rows as `tokens`, unless `rows` says otherwise.
void check_shapes(const CachedSequence& sequence, std::optional<Int> rows = {});
/// `first` is the number that the first row has in a message.
void check_values(const CachedSequence& sequence, Int vocab_size, Int first);

}  // namespace fusel::data
