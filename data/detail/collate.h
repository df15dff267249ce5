#pragma once

#include <fusel/data/detail/pieces.h>

namespace fusel::data {

/// Lays each row's pieces end to end, pads the rows, and moves them to the device.
Batch collate(const std::vector<std::vector<Piece>>& rows, bool packed, Device device);

Tensor moved(const Tensor& x, Device device);

/// Throws at options that make no batch.
BatchOptions checked(const BatchOptions& options);

}  // namespace fusel::data
