#include <fusel/nn/models/rope.h>
#include <fusel/ops/indexing.h>
#include <fusel/ops/unary.h>
#include <fusel/ops/views.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/tensor/factories.h>

#include <bit>
#include <cmath>

namespace fusel::nn {

using Int = std::int64_t;

std::vector<Int> positions_of(const std::vector<Segment>& segments) {
  std::vector<Int> positions;
  for (const auto [first, count] : segments) {
    for (Int i = 0; i < count; ++i) positions.push_back(first + i);
  }
  return positions;
}

Tensor Rope::table_for(Int length, Device device) const {
  const std::scoped_lock lock(mutex_);
  if (table_.defined() && table_.size(2) >= length && table_.device() == device) return table_;
  const auto& [inv_freq, magnitude, longest_short, long_inv_freq, inv_freq_at, most] = frequencies_;
  const auto positions = static_cast<Int>(std::bit_ceil<std::uint64_t>(length));
  std::vector<float> values;
  for (const bool sine : {false, true}) {
    for (const std::vector<float>* all : {&inv_freq, &long_inv_freq}) {
      for (Int t = 0; t < positions; ++t) {
        for (const float frequency : *all) {
          const float angle = static_cast<float>(t) * frequency;
          values.push_back((sine ? std::sin(angle) : std::cos(angle)) *
                           static_cast<float>(magnitude));
        }
      }
    }
  }
  const Shape shape{2, long_inv_freq.empty() ? 1 : 2, positions, std::ssize(inv_freq)};
  return table_ = copy_of(from_vector(values, shape), DType::f32, device);
}

Rope::Tables Rope::dynamic_tables(const std::vector<Segment>& segments, const Shape& rows,
                                  Device device) const {
  std::vector<float> angles;
  for (const auto [first, count] : segments) {
    const std::vector<float> inv_freq = frequencies_.inv_freq_at(first + count);
    for (Int t = first; t < first + count; ++t) {
      for (const float frequency : inv_freq) angles.push_back(static_cast<float>(t) * frequency);
    }
  }
  const Tensor all =
      from_vector(angles, rows.appending(std::ssize(frequencies_.inv_freq))).to(device);
  return {cos(all), sin(all)};
}

Rope::Tables Rope::tables(const Tensor& tokens, const std::vector<Segment>& segments) const {
  Int longest = segments.empty() ? tokens.size(1) : 0;
  for (const auto [first, count] : segments) longest = std::max(longest, first + count);
  if (frequencies_.inv_freq_at && longest > frequencies_.longest_short) {
    return segments.empty() ? dynamic_tables({{0, longest}}, {longest}, tokens.device())
                            : dynamic_tables(segments, tokens.shape(), tokens.device());
  }
  const Tensor table = table_for(longest, tokens.device());
  const auto first_row = [&](Int length) {
    return length > frequencies_.longest_short ? table.size(2) : 0;
  };
  const Tensor cos = flatten(select(table, 0, 0), 0, 1), sin = flatten(select(table, 0, 1), 0, 1);
  if (segments.empty()) {
    return {narrow(cos, 0, first_row(longest), longest),
            narrow(sin, 0, first_row(longest), longest)};
  }
  std::vector<Segment> rows = segments;
  for (auto& [first, count] : rows) first += first_row(first + count);
  const Tensor index = from_vector(positions_of(rows), tokens.shape()).to(tokens.device());
  return {embedding(cos, index), embedding(sin, index)};
}

}  // namespace fusel::nn
