#pragma once
// Plain f64 arrays and loops, for the expected values of ops.

#include "support.h"

namespace fusel::test {

struct Array {
  Ids shape;
  Values data;

  /// Broadcasts: extra leading coordinates, and those of dimensions of size 1, are ignored.
  double at(const Ids& position) const {
    std::int64_t offset = 0;
    for (std::size_t d = 0, extra = position.size() - shape.size(); d < shape.size(); ++d) {
      offset = offset * shape[d] + (shape[d] == 1 ? 0 : position[extra + d]);
    }
    return data[offset];
  }

  /// The values along `dim` that pass through `position`.
  Values lane(Ids position, std::size_t dim) const {
    Values along;
    for (position[dim] = 0; position[dim] < shape[dim]; ++position[dim])
      along.push_back(at(position));
    return along;
  }
};

using Arrays = std::vector<Array>;

inline Array generate(const Ids& shape, const std::function<double(const Ids&)>& f) {
  Array result{shape, {}};
  Ids position(shape.size());
  for (std::int64_t i = 0; i < Shape(shape).numel(); ++i) {
    result.data.push_back(f(position));
    for (auto d = shape.size(); d-- > 0;) {
      if (++position[d] < shape[d]) break;
      position[d] = 0;
    }
  }
  return result;
}

/// Positive: at least 0.5. Whole: in [-2, 2], so with ties. Index: in [0, limit). Distinct: an
/// index that does not repeat along the last dimension.
enum class Draw : std::uint8_t { normal, positive, whole, index, distinct, mask };

struct Input {
  Ids shape;
  Draw draw = Draw::normal;
  std::int64_t limit = 0;
};

struct OpCase {
  std::string name;
  std::vector<Input> inputs;
  std::function<Tensor(const Tensors&)> op;
  std::function<Array(const Arrays&)> expected;
  bool smooth = true;  // whether gradcheck applies
};

/// Every op, with `rows` and `cols` as the main sizes.
std::vector<OpCase> op_cases(std::int64_t rows, std::int64_t cols);

}  // namespace fusel::test
