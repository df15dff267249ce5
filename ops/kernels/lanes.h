#pragma once

#include <fusel/tensor/backend/tile.h>

namespace fusel::kernels {

/// A contiguous [outer, length, inner] array, seen as its outer * inner runs along the middle.
struct Lanes {
  Span base;
  Index length, inner;

  FUSEL_HD Span operator[](Index lane) const {
    if (inner == 1) return base.at(lane * length);
    return base.at(lane / inner * length * inner + lane % inner, inner);
  }
};

}  // namespace fusel::kernels
