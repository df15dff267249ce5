#include <fusel/data/detail/shards.h>
#include <fusel/io/detail/json.h>
#include <fusel/tensor/detail/check.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/tensor/factories.h>

#include <algorithm>
#include <charconv>
#include <cmath>

namespace fusel::data {
namespace {

namespace fs = std::filesystem;

constexpr const char* format_name = "fusel-teacher-cache";
constexpr int format_version = 2;
constexpr const char* alignment = "next_token";

/// `to` may be wider than `from`.
void copy_rows(const Tensor& to, Int to_row, const Tensor& from, Int from_row, Int count) {
  const Shape shape = from.shape().with(0, count);
  if (count < 1 || from.numel() == 0) return;
  alias(to, shape, to.strides(), to_row * to.stride(0))
      .copy_(alias(from, shape, from.strides(), from_row * from.stride(0)));
}

StoredRows parse_rows(StateDict& all, int version) {
  require_integer("teacher cache", all["tokens"], "tokens");
  StoredRows rows{{all["tokens"]}, {}};
  for (const TeacherPart& part : teacher_parts) rows.parts.*part.member = all[part.name];
  // Version 1 stores every row.
  if (version == 1) all["runs"] = from_vector<Int>({0, all["tokens"].numel()}, {1, 2});
  require_integer("teacher cache", all["runs"], "runs");
  const std::vector<Int> spans = all["runs"].to_vector<Int>();
  Int end = 0, stored = 0;
  for (std::size_t i = 0; i + 1 < spans.size(); i += 2) {
    const Int first = spans[i], count = spans[i + 1];
    if (first < end || count < 0 || count > all["tokens"].numel() - first)
      fail("run {} overlaps the one before, or passes the end of the tokens", i / 2);
    rows.runs.push_back({first, count, stored});
    end = first + count;
    stored += count;
  }
  check_shapes(rows.parts, stored);
  return rows;
}

Shard parse_shard(Archive file, Int index) {
  const auto number = [&]<class T>(const char* key, T value) {
    const std::string& text = file.metadata[key];
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc{} || end != text.data() + text.size())
      fail("the metadata has no valid {}", key);
    return value;
  };
  if (file.metadata["format"] != format_name) fail("this is not a shard of a teacher cache");
  const int version = known_version(number("version", 0), format_version);
  if (file.metadata["alignment"] != alignment) fail("the alignment is not {}", alignment);
  if (number("shard", index) != index)
    fail("this is shard {}, under another's name", number("shard", index));

  StateDict& all = file.tensors;
  require_integer("teacher cache", all["offsets"], "offsets");
  Shard shard{{number("vocab_size", Int{}), number("temperature", 0.0), file.metadata["source"],
               file.metadata["documents"] == "true"},
              parse_rows(all, version),
              all["offsets"].to_vector<Int>(),
              file.metadata["last"] == "true",
              std::move(file.files),
              file.checksum,
              file.metadata["previous"],
              file.stamp};
  check_info(shard.info);
  const Int rows = shard.rows.parts.tokens.numel();
  if (shard.offsets.empty() || shard.offsets.front() != 0 ||
      !std::ranges::is_sorted(shard.offsets) || shard.offsets.back() != rows) {
    fail("the offsets do not rise from 0 to the {} rows", rows);
  }
  return shard;
}

}  // namespace

StoredRows StoredRows::of(const std::vector<CachedSequence>& sequences, Int k) {
  StoredRows all;
  std::vector<std::pair<const CachedSequence*, Int>> sources;  // of each run, with its row there
  std::vector<std::int32_t> tokens;
  Int stored = 0;
  for (const CachedSequence& s : sequences) {
    const std::vector<std::int32_t> ids = s.ids.to_vector<std::int32_t>();
    bool in_run = false;
    for (Int row = 0, width = s.ids.size(1); row < s.ids.size(0); ++row) {
      const bool has_id = std::any_of(ids.begin() + row * width, ids.begin() + (row + 1) * width,
                                      [](Int id) { return id >= 0; });
      if (has_id && !in_run) {
        all.runs.push_back({std::ssize(tokens) + row, 0, stored});
        sources.emplace_back(&s, row);
      }
      if (has_id) ++all.runs.back().count, ++stored;
      in_run = has_id;
    }
    std::ranges::copy(s.tokens.to_vector<std::int32_t>(), std::back_inserter(tokens));
  }
  all.parts = {from_vector(tokens), empty({0, k}, DType::i32), empty({0, k})};
  for (const auto& [name, member, dtype, blank] : teacher_parts) {
    if (sequences.empty() || !(sequences[0].*member).defined()) continue;
    const Shape shape = (all.parts.*member).defined()
                            ? Shape{stored, k}
                            : (sequences[0].*member).shape().with(0, stored);
    all.parts.*member = full(shape, blank, dtype);
    for (std::size_t i = 0; const auto& [sequence, row] : sources) {
      const Run& run = all.runs[i++];
      copy_rows(all.parts.*member, run.stored, (sequence->*member).detach(), row, run.count);
    }
  }
  return all;
}

CachedSequence StoredRows::read(Int first, Int count) const {
  CachedSequence found{empty({count}, parts.tokens.dtype())};
  copy_rows(found.tokens, 0, parts.tokens, first, count);
  const auto begin =
      std::ranges::upper_bound(runs, first, {}, [](Run r) { return r.first + r.count; });
  for (const TeacherPart& part : teacher_parts) {
    const Tensor& all = parts.*part.member;
    if (!all.defined()) continue;
    found.*part.member = full(all.shape().with(0, count), part.blank, all.dtype());
    for (auto run = begin; run != runs.end() && run->first < first + count; ++run) {
      const Int from = std::max(first, run->first),
                to = std::min(first + count, run->first + run->count);
      copy_rows(found.*part.member, from - first, all, run->stored + from - run->first, to - from);
    }
  }
  return found;
}

StateDict StoredRows::tensors() const {
  std::vector<Int> spans;
  for (const Run& run : runs) spans.insert(spans.end(), {run.first, run.count});
  StateDict all{{"tokens", parts.tokens}, {"runs", from_vector(spans, {std::ssize(runs), 2})}};
  for (const TeacherPart& part : teacher_parts) {
    if ((parts.*part.member).defined()) all[part.name] = parts.*part.member;
  }
  return all;
}

fs::path shard_path(const fs::path& folder, Int number) {
  return folder / fmt::format("shard-{:05}.safetensors", number);
}

Shard load_shard(const fs::path& folder, Int number, Verify verify) {
  const fs::path path = shard_path(folder, number);
  Archive file = load_archive(path, verify);
  return at_place(path, [&] { return parse_shard(std::move(file), number); });
}

void save_shard(const fs::path& folder, Int number, const Shard& shard) {
  Archive content{{shard.rows.tensors(),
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
  content.tensors["offsets"] = from_vector(shard.offsets);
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

void check_shapes(const CachedSequence& s, std::optional<Int> rows) {
  const char* op = "teacher cache";
  require_integer(op, s.tokens, "tokens");
  require_integer(op, s.ids, "ids");
  require_floating(op, s.logprobs, "logprobs");
  if (s.ids.dim() != 2) fail("{}: ids has shape {}, but must be [L, K]", op, s.ids.shape());
  require_shape(op, s.tokens, "tokens", {rows ? s.tokens.numel() : s.ids.size(0)});
  require_shape(op, s.ids, "ids", s.ids.shape().with(0, rows.value_or(s.ids.size(0))));
  require_shape(op, s.logprobs, "logprobs", s.ids.shape());
  if (!s.tail_logprob.defined() && !s.samples.defined()) return;
  require_floating(op, s.tail_logprob, "tail_logprob");
  require_shape(op, s.tail_logprob, "tail_logprob", {s.ids.size(0)});
  if (!s.samples.defined()) return;
  require_integer(op, s.samples, "samples");
  require_shape(op, s.samples, "samples",
                {s.ids.size(0), s.samples.dim() == 2 ? std::max<Int>(1, s.samples.size(1)) : 1});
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
  check(s.samples, "sample", -1, last);
  // The log-probability of a token that is certain may round to just above 0.
  check(s.logprobs, "log-probability", -HUGE_VAL, 0.01);
  check(s.tail_logprob, "the tail's log-probability", -HUGE_VAL, 0.01);
}

}  // namespace fusel::data
