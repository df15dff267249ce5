#include <fusel/data/cache.h>
#include <fusel/data/detail/shards.h>
#include <fusel/tensor/detail/impl.h>

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <mutex>

namespace fusel::data {
namespace {

namespace fs = std::filesystem;

/// The number of the shard that has this name, or -1.
Int shard_number(const fs::path& path) {
  const std::string name = path.filename();
  Int number = -1;
  if (name.starts_with("shard-")) std::from_chars(&name[6], name.data() + name.size(), number);
  return number >= 0 && shard_path({}, number) == name ? number : -1;
}

}  // namespace

/// The shards that a folder has, up to the last one or the first gap. Each is verified once here.
class Shards {
 public:
  explicit Shards(fs::path path) : folder(std::move(path)) {
    for (std::error_code absent; !finished && fs::exists(shard_path(folder, size()), absent);) {
      Shard shard = load_shard(folder, size(), Verify::always);
      const bool tails = shard.rows.parts.tail_logprob.defined();
      if (size() == 0) info = shard.info, has_tails = tails, samples = shard.rows.samples();
      const bool follows = shard.previous.empty() || shard.previous == last_checksum();
      // A writer that resumes and adds nothing ends with a shard that has no sequence and no parts.
      const bool has_same_parts =
          shard.offsets.size() == 1 || (tails == has_tails && shard.rows.samples() == samples);
      if (shard.info != info || !has_same_parts || !follows)
        fail("{}: this shard is of another cache than the first",
             shard_path(folder, size()).native());
      for (std::size_t i = 1; i < shard.offsets.size(); ++i)
        places_.push_back({size(), shard.offsets[i - 1], shard.offsets[i] - shard.offsets[i - 1]});
      for (const Int token : shard.rows.parts.tokens.to_vector<Int>())
        largest_token = std::max(largest_token, token);
      files.merge(shard.files);
      finished = shard.last;
      mapped_[size() % mapped_.size()] = {size(), std::make_shared<StoredRows>(shard.rows)};
      checksums.push_back(shard.checksum);
      stamps_.push_back(shard.stamp);
    }
  }

  Int size() const { return std::ssize(checksums); }
  Int sequences() const { return std::ssize(places_); }
  std::string last_checksum() const { return checksums.empty() ? "" : checksums.back(); }

  Int length(Int sequence) const {
    if (sequence < 0 || sequence >= sequences())
      fail("{}: no sequence {} among {}", folder.native(), sequence, sequences());
    return places_[sequence].length;
  }

  CachedSequence read(Int sequence, Int first, Int count) const {
    if (first < 0 || count < 0 || count > length(sequence) - first) {
      fail("{}: cannot read {} rows from {} of {}", folder.native(), count, first,
           length(sequence));
    }
    const Place& place = places_[sequence];
    CachedSequence found = stamps_[place.shard].guard(
        [&] { return rows_of(place.shard)->read(place.first + first, count); });
    at_place(shard_path(folder, place.shard),
             [&] { check_values(found, info.vocab_size, place.first + first); });
    found.temperature = info.temperature;
    return found;
  }

  fs::path folder;
  CacheInfo info;
  Files files;
  std::vector<std::string> checksums;
  bool finished = false, has_tails = false;
  Int largest_token = 0, samples = 0;

 private:
  struct Place {
    Int shard, first, length;
  };
  struct Mapped {
    Int shard = -1;
    std::shared_ptr<const StoredRows> rows;
  };

  std::shared_ptr<const StoredRows> rows_of(Int shard) const {
    const std::scoped_lock lock(mutex_);
    Mapped& slot = mapped_[shard % mapped_.size()];
    if (slot.shard == shard) return slot.rows;
    const Shard again = load_shard(folder, shard, Verify::never);
    const auto end = std::ranges::upper_bound(places_, shard, {}, &Place::shard);
    const bool same_size = again.offsets.back() == end[-1].first + end[-1].length;
    if (!same_size || (!again.checksum.empty() && again.checksum != checksums[shard]))
      fail("{}: this shard has changed since the cache was opened",
           shard_path(folder, shard).native());
    slot = {shard, std::make_shared<StoredRows>(again.rows)};
    return slot.rows;
  }

  std::vector<Place> places_;
  std::vector<FileStamp> stamps_;
  // Linux allows a process 65,530 mappings, so shards take turns in this table.
  mutable std::vector<Mapped> mapped_ = std::vector<Mapped>(4096);
  mutable std::mutex mutex_;
};

std::optional<CacheInfo> cache_info(const fs::path& folder) {
  if (std::error_code absent; !fs::exists(shard_path(folder, 0), absent)) return {};
  return load_shard(folder, 0, Verify::never).info;
}

CacheWriter::CacheWriter(fs::path folder, CacheInfo info, Int shard_rows, Files teacher_files)
    : folder_(std::move(folder)), info_(std::move(info)), shard_rows_(shard_rows) {
  at_place("CacheWriter", [&] { check_info(info_); });
  lock_ = lock_folder(folder_);
  // Shards past a gap will be written again, so they too must be this cache's own.
  for (const fs::path& path : fs::directory_iterator(folder_)) {
    const Int number = shard_number(path);
    if (number < 0 || load_shard(folder_, number, Verify::never).info == info_) continue;
    fail("{}: it holds a cache of another source, vocabulary or temperature; choose another folder",
         folder_.native());
  }
  stored_ = std::make_shared<Shards>(folder_);
  shards_ = stored_->size();
  size_ = stored_->sequences();
  finished_ = stored_->finished;
  has_tails_ = stored_->has_tails;
  samples_ = stored_->samples;
  if (stored_->files.empty()) unwritten_files_ = std::move(teacher_files);
  if (finished_) lock_.reset();
}

bool CacheWriter::holds(Int number, const CachedSequence& sequence) const {
  check_shapes(sequence);
  const CachedSequence stored = stored_->read(number, 0, stored_->length(number));
  const Int k = std::max(stored.ids.size(1), sequence.ids.size(1));
  const auto hash = [&](const CachedSequence& s) {
    return hash_of(StoredRows::of({s}, k).tensors());
  };
  return hash(stored) == hash(sequence);
}

void CacheWriter::add(const CachedSequence& sequence) {
  if (finished_) fail("{}: the cache is finished, and takes no more", folder_.native());
  check_shapes(sequence);
  if (const double own = sequence.temperature.value_or(info_.temperature);
      own != info_.temperature) {
    fail("{}: the cache has temperature {}, but these log-probabilities have {}", folder_.native(),
         info_.temperature, own);
  }
  check_values(sequence, info_.vocab_size, 0);
  if (size_ > 0 && has_tails_ != sequence.tail_logprob.defined()) {
    fail("{}: all sequences or none must have a tail_logprob", folder_.native());
  }
  const Int samples = sequence.samples.defined() ? sequence.samples.size(1) : 0;
  if (size_ > 0 && samples != samples_)
    fail("{}: the cache has {} samples in a row, and not {}", folder_.native(), samples_, samples);
  // A full shard waits for the next sequence, so that the last one is never empty.
  if (pending_rows_ >= shard_rows_ && !pending_.empty()) write_shard(false);
  CachedSequence own{copy_of(sequence.tokens, DType::i32, Device::cpu())};
  for (const auto& [name, member, dtype, blank] : teacher_parts) {
    if ((sequence.*member).defined()) own.*member = copy_of(sequence.*member, dtype, Device::cpu());
  }
  pending_.push_back(std::move(own));
  pending_rows_ += sequence.tokens.numel();
  has_tails_ = sequence.tail_logprob.defined();
  samples_ = samples;
  ++size_;
}

void CacheWriter::finish() {
  if (!finished_) write_shard(true);
  finished_ = true;
  lock_.reset();
}

void CacheWriter::write_shard(bool last) {
  Int k = 0;
  for (const CachedSequence& s : pending_) k = std::max(k, s.ids.size(1));
  Shard shard{info_, StoredRows::of(pending_, k), {0}, last, unwritten_files_};
  for (const CachedSequence& s : pending_)
    shard.offsets.push_back(shard.offsets.back() + s.tokens.numel());
  shard.previous = shards_ == stored_->size()
                       ? stored_->last_checksum()
                       : load_shard(folder_, shards_ - 1, Verify::never).checksum;
  // A shard past a gap would not follow the new one, and is to be written again in any case.
  fs::remove(shard_path(folder_, shards_ + 1));
  save_shard(folder_, shards_, shard);
  ++shards_;
  unwritten_files_.clear();
  pending_.clear();
  pending_rows_ = 0;
}

TeacherCache::TeacherCache(const fs::path& folder) : shards_(std::make_shared<Shards>(folder)) {
  if (shards_->finished) return;
  fail("{}: this shard is missing; if the cache was interrupted, repeat the command that made it",
       shard_path(folder, shards_->size()).native());
}

const fs::path& TeacherCache::folder() const { return shards_->folder; }
const CacheInfo& TeacherCache::info() const { return shards_->info; }
const Files& TeacherCache::teacher_files() const { return shards_->files; }
std::string TeacherCache::checksum() const {
  return hash_of(fmt::format("{}", fmt::join(shards_->checksums, "")));
}
Int TeacherCache::size() const { return shards_->sequences(); }
Int TeacherCache::length(Int sequence) const { return shards_->length(sequence); }

CachedSequence TeacherCache::read(Int sequence, Int first, Int count) const {
  return shards_->read(sequence, first, count);
}

void TeacherCache::require_below(Int vocab_size) const {
  if (shards_->largest_token < vocab_size) return;
  fail("{}: it has token {}, outside the vocabulary of {}", folder().native(),
       shards_->largest_token, vocab_size);
}

void TeacherCache::require(Int vocab_size, double temperature) const {
  if (vocab_size != info().vocab_size) {
    fail("{}: the cache has a vocabulary of {}, but the student has {}", folder().native(),
         info().vocab_size, vocab_size);
  }
  if (temperature != info().temperature) {
    fail("{}: the cache has temperature {}, and cannot serve {}", folder().native(),
         info().temperature, temperature);
  }
}

}  // namespace fusel::data
