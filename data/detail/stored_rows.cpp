#include <fusel/data/detail/shards.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/tensor/factories.h>

#include <algorithm>

namespace fusel::data {
namespace {

/// `to` may be wider than `from`.
void copy_rows(const Tensor& to, Int to_row, const Tensor& from, Int from_row, Int count) {
  const Shape shape = from.shape().with(0, count);
  if (count < 1 || from.numel() == 0) return;
  alias(to, shape, to.strides(), to_row * to.stride(0))
      .copy_(alias(from, shape, from.strides(), from_row * from.stride(0)));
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

}  // namespace fusel::data
