#include <fusel/data/cache.h>
#include <fusel/io/detail/file.h>
#include <fusel/tensor/detail/check.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/tensor/factories.h>

#include <charconv>
#include <cmath>
#include <limits>

namespace fusel::data {
namespace {

namespace fs = std::filesystem;

constexpr const char* format_name = "fusel-teacher-cache";
constexpr int format_version = 1;
constexpr const char* alignment = "next_token";

fs::path shard_path(const fs::path& folder, std::int64_t index) {
  return folder / fmt::format("shard-{:05}.safetensors", index);
}

Tensor rows(const Tensor& x, std::int64_t first, std::int64_t count) {
  if (!x.defined()) return x;
  return alias(x, x.shape().with(0, count), x.strides(), x.numel() > 0 ? first * x.stride(0) : 0);
}

void check_info(const CacheInfo& info) {
  if (info.vocab_size < 1 || info.vocab_size > INT32_MAX)
    fail("vocab_size cannot be {}", info.vocab_size);
  if (!(info.temperature > 0 && std::isfinite(info.temperature)))
    fail("temperature cannot be {}", info.temperature);
}

void check_shapes(const CachedSequence& s) {
  const char* op = "teacher cache";
  require_integer(op, s.tokens, "tokens");
  require_integer(op, s.ids, "ids");
  require_floating(op, s.logprobs, "logprobs");
  if (s.ids.dim() != 2) fail("{}: ids has shape {}, but must be [L, K]", op, s.ids.shape());
  require_shape(op, s.tokens, "tokens", {s.ids.size(0)});
  require_shape(op, s.logprobs, "logprobs", s.ids.shape());
  if (!s.tail_logprob.defined()) return;
  require_floating(op, s.tail_logprob, "tail_logprob");
  require_shape(op, s.tail_logprob, "tail_logprob", s.tokens.shape());
}

/// `first` is the number that the first row has in a message.
void check_values(const CachedSequence& s, std::int64_t vocab, std::int64_t first) {
  const auto check = [&](const Tensor& x, const char* name, double least, double most) {
    if (!x.defined()) return;
    for (std::int64_t i = 0; const double value : x.to_vector<double>()) {
      if (!(value >= least && value <= most)) {
        fail("row {}: {} {} is outside [{}, {}]", first + i / (x.numel() / x.size(0)), name, value,
             least, most);
      }
      ++i;
    }
  };
  const auto last = static_cast<double>(vocab - 1);
  check(s.tokens, "token", 0, last);
  check(s.ids, "id", -1, last);
  // A certain token's may round to just above 0.
  check(s.logprobs, "log-probability", -std::numeric_limits<double>::infinity(), 0.01);
  check(s.tail_logprob, "the tail's log-probability", -std::numeric_limits<double>::infinity(),
        0.01);
}

struct Shard {
  CacheInfo info;
  CachedSequence rows;
  std::vector<std::int64_t> offsets;
  bool last;
};

Shard parse_shard(Safetensors file, std::int64_t index) {
  const auto number = [&]<class T>(const char* key, T value) {
    const std::string& text = file.metadata[key];
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc{} || end != text.data() + text.size())
      fail("the metadata has no valid {}", key);
    return value;
  };
  if (file.metadata["format"] != format_name) fail("this is not a shard of a teacher cache");
  if (const int version = number("version", 0); version != format_version) {
    fail("the cache has format version {}, and this fusel reads up to {}", version, format_version);
  }
  if (file.metadata["alignment"] != alignment) fail("the alignment is not {}", alignment);
  if (number("shard", index) != index)
    fail("this is shard {}, under another's name", number("shard", index));

  StateDict& all = file.tensors;
  require_integer("teacher cache", all["offsets"], "offsets");
  Shard shard{
      {number("vocab_size", std::int64_t{}), number("temperature", 0.0), file.metadata["source"]},
      {all["tokens"], all["ids"], all["logprobs"], all["tail_logprob"]},
      all["offsets"].to_vector<std::int64_t>(),
      file.metadata["last"] == "true"};
  check_info(shard.info);
  check_shapes(shard.rows);
  if (shard.offsets.empty() || shard.offsets.front() != 0 ||
      !std::ranges::is_sorted(shard.offsets) || shard.offsets.back() != shard.rows.tokens.numel()) {
    fail("the offsets do not rise from 0 to the {} rows", shard.rows.tokens.numel());
  }
  return shard;
}

/// The shards that are there, up to the last one or the first gap.
std::vector<Shard> read_shards(const fs::path& folder) {
  std::vector<Shard> shards;
  std::error_code absent;
  while (shards.empty() || !shards.back().last) {
    const fs::path path = shard_path(folder, std::ssize(shards));
    if (!fs::exists(path, absent)) break;
    Safetensors file = load_safetensors(path);
    shards.push_back(
        at_place(path, [&] { return parse_shard(std::move(file), std::ssize(shards)); }));
    if (shards.back().info != shards.front().info ||
        shards.back().rows.tail_logprob.defined() != shards.front().rows.tail_logprob.defined()) {
      fail("{}: this shard is of another cache than the first", path.native());
    }
  }
  return shards;
}

}  // namespace

CacheWriter::CacheWriter(fs::path folder, CacheInfo info, std::int64_t shard_rows)
    : folder_(std::move(folder)), info_(std::move(info)), shard_rows_(shard_rows) {
  at_place("CacheWriter", [&] { check_info(info_); });
  make_folder(folder_);
  for (const Shard& shard : read_shards(folder_)) {
    if (shard.info != info_) {
      fail(
          "{}: it holds a cache of another source, vocabulary or temperature; choose another "
          "folder",
          folder_.native());
    }
    ++shards_;
    size_ += std::ssize(shard.offsets) - 1;
    finished_ = shard.last;
    has_tails_ = shard.rows.tail_logprob.defined();
  }
}

void CacheWriter::add(const CachedSequence& sequence) {
  if (finished_) fail("{}: the cache is finished, and takes no more", folder_.native());
  check_shapes(sequence);
  const auto host = [](const Tensor& x, DType dtype) {
    return x.defined() ? copy_of(x, dtype, Device::cpu()) : x;
  };
  check_values(sequence, info_.vocab_size, 0);
  if (size_ > 0 && has_tails_ != sequence.tail_logprob.defined()) {
    fail("{}: all sequences or none must have a tail_logprob", folder_.native());
  }
  // A full shard waits for the next sequence, so that the last one is never empty.
  if (pending_rows_ >= shard_rows_ && !pending_.empty()) write_shard(false);
  pending_.push_back({host(sequence.tokens, DType::i32), host(sequence.ids, DType::i32),
                      host(sequence.logprobs, DType::f32),
                      host(sequence.tail_logprob, DType::f32)});
  pending_rows_ += sequence.tokens.numel();
  has_tails_ = sequence.tail_logprob.defined();
  ++size_;
}

void CacheWriter::finish() {
  if (!finished_) write_shard(true);
  finished_ = true;
}

void CacheWriter::write_shard(bool last) {
  std::int64_t k = 0;
  for (const CachedSequence& s : pending_) k = std::max(k, s.ids.size(1));
  StateDict all{{"tokens", empty({pending_rows_}, DType::i32)},
                {"ids", full({pending_rows_, k}, -1, DType::i32)},
                {"logprobs", full({pending_rows_, k}, -std::numeric_limits<double>::infinity())}};
  if (has_tails_) all["tail_logprob"] = empty({pending_rows_});
  std::vector<std::int64_t> offsets{0};
  for (const CachedSequence& s : pending_) {
    const auto place = [&](const char* name, const Tensor& x) {
      if (!x.defined() || x.numel() == 0) return;
      alias(all[name], x.shape(), all[name].strides(), offsets.back() * all[name].stride(0))
          .copy_(x);
    };
    place("tokens", s.tokens);
    place("ids", s.ids);
    place("logprobs", s.logprobs);
    place("tail_logprob", s.tail_logprob);
    offsets.push_back(offsets.back() + s.tokens.numel());
  }
  all["offsets"] = from_vector(offsets);
  save_safetensors(shard_path(folder_, shards_),
                   {all,
                    {{"format", format_name},
                     {"version", std::to_string(format_version)},
                     {"alignment", alignment},
                     {"vocab_size", std::to_string(info_.vocab_size)},
                     {"temperature", fmt::format("{}", info_.temperature)},
                     {"source", info_.source},
                     {"shard", std::to_string(shards_)},
                     {"last", last ? "true" : "false"}}});
  ++shards_;
  pending_.clear();
  pending_rows_ = 0;
}

TeacherCache::TeacherCache(const fs::path& folder) : folder_(folder) {
  const std::vector<Shard> shards = read_shards(folder);
  if (shards.empty() || !shards.back().last) {
    fail("{}: this shard is missing; if the cache was interrupted, repeat the command that made it",
         shard_path(folder, std::ssize(shards)).native());
  }
  info_ = shards.front().info;
  for (const Shard& shard : shards) {
    for (std::size_t i = 1; i < shard.offsets.size(); ++i) {
      places_.push_back(
          {std::ssize(shards_), shard.offsets[i - 1], shard.offsets[i] - shard.offsets[i - 1]});
    }
    shards_.push_back(shard.rows);
  }
}

void TeacherCache::require(std::int64_t vocab_size, double temperature) const {
  if (vocab_size != info_.vocab_size) {
    fail("{}: the cache has a vocabulary of {}, but the student has {}", folder_.native(),
         info_.vocab_size, vocab_size);
  }
  if (temperature != info_.temperature) {
    fail("{}: the cache has temperature {}, and cannot serve {}", folder_.native(),
         info_.temperature, temperature);
  }
}

std::int64_t TeacherCache::length(std::int64_t sequence) const {
  if (sequence < 0 || sequence >= size())
    fail("{}: no sequence {} among {}", folder_.native(), sequence, size());
  return places_[sequence].length;
}

CachedSequence TeacherCache::read(std::int64_t sequence, std::int64_t first,
                                  std::int64_t count) const {
  if (first < 0 || count < 0 || count > length(sequence) - first) {
    fail("{}: cannot read {} rows from {} of {}", folder_.native(), count, first, length(sequence));
  }
  const Place& place = places_[sequence];
  const CachedSequence& all = shards_[place.shard];
  const auto part = [&](const Tensor& x) {
    return x.defined() ? copy_of(rows(x, place.first + first, count)) : x;
  };
  CachedSequence found{part(all.tokens), part(all.ids), part(all.logprobs), part(all.tail_logprob)};
  at_place(shard_path(folder_, place.shard),
           [&] { check_values(found, info_.vocab_size, place.first + first); });
  return found;
}

}  // namespace fusel::data
