#pragma once

#include <fusel/data/batches.h>

namespace fusel::data {

/// A window as it was read. It has one token more than positions, which is the last label.
struct Piece {
  CachedSequence content;
  std::vector<bool> labelled;  // This has an entry for each position.
};

Piece piece_of(const Document& document);

/// Lays each row's pieces end to end, pads the rows, and moves them to the device.
Batch collate(const std::vector<std::vector<Piece>>& rows, bool packed, Device device);

Tensor moved(const Tensor& x, Device device);

/// Throws at sizes below 1.
BatchOptions checked(const BatchOptions& options);

}  // namespace fusel::data
