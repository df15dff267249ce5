#pragma once
// A sparse loss on a bf16 head with no pass over the logits, for Hopper. Storing exponentials is
// QuACK's idea.
//
// Outside a row's slots, the gradient of its logits is exp(z) times one number. So the product's
// epilogue stores E = 2^(z - offset) in bf16 and sums it in f32, taking the slots' logits aside.
// Once the row is solved, its slots' entries are patched and the number goes into the small
// operands: dX = diag(r) · (E · W) and dW = Eᵀ · (diag(r) · X) are then plain products.

#include <fusel/losses/kernels/row_loss.h>

namespace fusel::kernels {

struct ExpEpilogue {
  static constexpr int tile_columns = 256;

  Index rows, vocab, width;
  Rows hidden;         // [rows, width]; multiplied by r in the end
  Rows weight;         // [vocab, width]
  Rows out;            // [rows, vocab] with room for whole tiles; null if no gradient is wanted
  float* row_factors;  // r
  float scale;         // of the head; positive
  void* scratch;

  constexpr Index tiles() const { return ceil_div(vocab, tile_columns); }
  static constexpr Index scratch_bytes(Index rows, Index vocab, int k) {
    return rows * (ceil_div(vocab, tile_columns) * 12 + (k + 1L) * 8 + 4);
  }
};

/// Does for one chunk what a product followed by row_loss() would. The objective has one
/// temperature, and neither smoothing nor metrics. Rows are contiguous and aligned to 16 bytes.
void exp_epilogue_loss(Stream stream, const RowLoss& loss, const ExpEpilogue& args);

/// What its three kernels hand on, all with a row for each row of the chunk.
struct ExpScratch {
  /// A slot as an entry of its tile's list; negative for the end.
  static constexpr int entry(int slot, int column) { return slot << 8 | column % 256; }

  struct alignas(8) Partial {
    float offset, sum;  // the tile's columns outside the slots add up to sum * 2^offset
  };

  Partial* partials;  // [tiles]
  int* first_entry;   // [tiles]
  int* next_entry;    // [slots]
  float* captured;    // [slots] the product at each slot's column
  float* shift;       // the offset of each tile that fits its window; a whole number
  int slots;
  float to_exponent;  // from a product to a power of 2
};

void exp_gemm(Stream stream, const ExpEpilogue& args, const ExpScratch& scratch);

}  // namespace fusel::kernels
