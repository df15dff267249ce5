#include <fusel/data/detail/shards.h>
#include <fusel/tensor/detail/check.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/tensor/factories.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <numeric>

namespace fusel::data {
namespace {

namespace fs = std::filesystem;

constexpr const char* format_name = "fusel-teacher-cache";
constexpr int format_version = 1;
constexpr const char* alignment = "next_token";

Shard parse_shard(Archive file, Int index) {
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
  Shard shard{{number("vocab_size", Int{}), number("temperature", 0.0), file.metadata["source"],
               file.metadata["documents"] == "true"},
              {all["tokens"], all["ids"], all["logprobs"], all["tail_logprob"]},
              all["offsets"].to_vector<Int>(),
              file.metadata["last"] == "true",
              std::move(file.files),
              file.checksum,
              file.metadata["previous"],
              file.stamp};
  check_info(shard.info);
  check_shapes(shard.rows);
  if (shard.offsets.empty() || shard.offsets.front() != 0 ||
      !std::ranges::is_sorted(shard.offsets) || shard.offsets.back() != shard.rows.tokens.numel()) {
    fail("the offsets do not rise from 0 to the {} rows", shard.rows.tokens.numel());
  }
  return shard;
}

}  // namespace

fs::path shard_path(const fs::path& folder, Int number) {
  return folder / fmt::format("shard-{:05}.safetensors", number);
}

Shard load_shard(const fs::path& folder, Int number, Verify verify) {
  const fs::path path = shard_path(folder, number);
  Archive file = load_archive(path, verify);
  return at_place(path, [&] { return parse_shard(std::move(file), number); });
}

void save_shard(const fs::path& folder, Int number, const Shard& shard) {
  Archive content{{{{"tokens", shard.rows.tokens},
                    {"ids", shard.rows.ids},
                    {"logprobs", shard.rows.logprobs},
                    {"offsets", from_vector(shard.offsets)}},
                   {{"format", format_name},
                    {"version", std::to_string(format_version)},
                    {"alignment", alignment},
                    {"vocab_size", std::to_string(shard.info.vocab_size)},
                    {"temperature", fmt::format("{}", shard.info.temperature)},
                    {"source", shard.info.source},
                    {"shard", std::to_string(number)},
                    {"previous", shard.previous},
                    {"last", shard.last ? "true" : "false"}}},
                  shard.files};
  if (shard.info.documents) content.metadata["documents"] = "true";
  if (shard.rows.tail_logprob.defined()) content.tensors["tail_logprob"] = shard.rows.tail_logprob;
  OutputFile file(shard_path(folder, number));
  write_archive(file, content);
  file.commit();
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

void check_values(const CachedSequence& s, Int vocab_size, Int first) {
  const auto check = [&](const Tensor& x, const char* name, double least, double most) {
    if (!x.defined()) return;
    for (Int i = 0; const double value : x.to_vector<double>()) {
      if (!(value >= least && value <= most)) {
        fail("row {}: {} {} is outside [{}, {}]", first + i / (x.numel() / x.size(0)), name, value,
             least, most);
      }
      ++i;
    }
  };
  const auto last = static_cast<double>(vocab_size - 1);
  check(s.tokens, "token", 0, last);
  check(s.ids, "id", -1, last);
  // The log-probability of a token that is certain may round to just above 0.
  check(s.logprobs, "log-probability", -HUGE_VAL, 0.01);
  check(s.tail_logprob, "the tail's log-probability", -HUGE_VAL, 0.01);
}

Shards::Shards(fs::path path) : folder(std::move(path)) {
  for (std::error_code absent; !finished && fs::exists(shard_path(folder, size()), absent);) {
    Shard shard = load_shard(folder, size(), Verify::always);
    if (size() == 0) info = shard.info, has_tails = shard.rows.tail_logprob.defined();
    const bool follows = shard.previous.empty() || shard.previous == last_checksum();
    if (shard.info != info || shard.rows.tail_logprob.defined() != has_tails || !follows)
      fail("{}: this shard is of another cache than the first",
           shard_path(folder, size()).native());
    for (std::size_t i = 1; i < shard.offsets.size(); ++i)
      places_.push_back({size(), shard.offsets[i - 1], shard.offsets[i] - shard.offsets[i - 1]});
    for (const Int token : shard.rows.tokens.to_vector<Int>())
      largest_token = std::max(largest_token, token);
    files.merge(shard.files);
    finished = shard.last;
    mapped_[size() % mapped_.size()] = {size(), shard.rows};
    checksums_.push_back(shard.checksum);
    stamps_.push_back(shard.stamp);
  }
}

std::string Shards::checksum() const {
  return hash_of(std::accumulate(checksums_.begin(), checksums_.end(), std::string()));
}

CachedSequence Shards::rows_of(Int shard) const {
  const std::scoped_lock lock(mutex_);
  Mapped& slot = mapped_[shard % mapped_.size()];
  if (slot.shard == shard) return slot.rows;
  const Shard again = load_shard(folder, shard, Verify::never);
  const auto end = std::ranges::upper_bound(places_, shard, {}, &Place::shard);
  const bool same_size = again.offsets.back() == end[-1].first + end[-1].length;
  if (!same_size || (!again.checksum.empty() && again.checksum != checksums_[shard]))
    fail("{}: this shard has changed since the cache was opened",
         shard_path(folder, shard).native());
  slot = {shard, again.rows};
  return slot.rows;
}

Int Shards::length(Int sequence) const {
  if (sequence < 0 || sequence >= sequences())
    fail("{}: no sequence {} among {}", folder.native(), sequence, sequences());
  return places_[sequence].length;
}

CachedSequence Shards::read(Int sequence, Int first, Int count) const {
  if (first < 0 || count < 0 || count > length(sequence) - first) {
    fail("{}: cannot read {} rows from {} of {}", folder.native(), count, first, length(sequence));
  }
  const Place& place = places_[sequence];
  const auto part = [&](const Tensor& x) {
    if (!x.defined()) return x;
    const Int offset = x.numel() > 0 ? (place.first + first) * x.stride(0) : 0;
    return copy_of(alias(x, x.shape().with(0, count), x.strides(), offset));
  };
  CachedSequence found = stamps_[place.shard].guard([&]() -> CachedSequence {
    const CachedSequence all = rows_of(place.shard);
    return {part(all.tokens), part(all.ids), part(all.logprobs), part(all.tail_logprob)};
  });
  at_place(shard_path(folder, place.shard),
           [&] { check_values(found, info.vocab_size, place.first + first); });
  return found;
}

}  // namespace fusel::data
