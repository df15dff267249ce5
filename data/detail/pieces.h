#pragma once
// Reads windows from a token file or a cache, and makes a batch of them.

#include <fusel/data/batches.h>

namespace fusel::data {

/// A window as it was read. It has one token more than positions, which is the last label.
struct Piece {
  CachedSequence content;
  std::vector<bool> labelled;  // [positions]
};

Piece read_piece(const Source& source, const Window& window, std::int64_t vocab_size);
Piece piece_of(const Document& document);

/// For each token, whether the teacher says anything of it in the row before.
std::vector<bool> counted_tokens(const CachedSequence& sequence);

/// Lays each row's pieces end to end, pads the rows, and moves them to the device.
Batch collate(const std::vector<std::vector<Piece>>& rows, bool packed, Device device);

Tensor moved(const Tensor& x, Device device);

/// Throws at options that make no batch.
BatchOptions checked(const BatchOptions& options);

}  // namespace fusel::data
