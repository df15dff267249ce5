#include <fusel/nn/models/rope.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/indexing.h>
#include <fusel/ops/unary.h>
#include <fusel/ops/views.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/tensor/factories.h>

#include <bit>
#include <cmath>

namespace fusel::nn {

Tensor Rope::table_for(Int length, Device device) const {
  const std::scoped_lock lock(mutex_);
  for (const Tensor& table : tables_) {
    if (table.size(2) >= length && table.device() == device) return table;
  }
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
  return tables_.emplace_back(copy_of(from_vector(values, shape), DType::f32, device));
}

Rope::Tables Rope::tables(const Tensor& positions, const Tensor& seq_lens, Int max_len) const {
  const bool has_long = max_len > frequencies_.longest_short;
  if (has_long && frequencies_.inv_freq_at) {
    const Tensor angles =
        unsqueeze(positions, -1).to(DType::f32) * frequencies_.inv_freq_at(seq_lens);
    return {cos(angles), sin(angles)};
  }
  const Tensor table = table_for(max_len, positions.device());
  const Tensor rows =
      has_long ? where(seq_lens > frequencies_.longest_short, positions + table.size(2), positions)
               : positions;
  const auto look_up = [&](int i) { return embedding(flatten(select(table, 0, i), 0, 1), rows); };
  return {look_up(0), look_up(1)};
}

}  // namespace fusel::nn
