#include <fusel/data/cache.h>
#include <fusel/data/detail/shards.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/tensor/factories.h>

#include <algorithm>
#include <charconv>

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

std::optional<CacheInfo> cache_info(const fs::path& folder) {
  if (std::error_code absent; !fs::exists(shard_path(folder, 0), absent)) return {};
  return load_shard(folder, 0, Verify::never).info;
}

CacheWriter::CacheWriter(fs::path folder, CacheInfo info, Int shard_rows, Files teacher_files)
    : folder_(std::move(folder)), info_(std::move(info)), shard_rows_(shard_rows) {
  at_place("CacheWriter", [&] { check_info(info_); });
  lock_ = std::make_shared<FolderLock>(folder_);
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
std::string TeacherCache::checksum() const { return shards_->checksum(); }
Int TeacherCache::size() const { return shards_->sequences(); }
Int TeacherCache::length(Int sequence) const { return shards_->length(sequence); }

CachedSequence TeacherCache::read(Int sequence, Int first, Int count) const {
  CachedSequence rows = shards_->read(sequence, first, count);
  rows.temperature = info().temperature;
  return rows;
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
