#pragma once
// A sparse loss on a bf16 head with no pass over the logits, for Hopper. Storing exponentials is
// QuACK's idea.
//
// Outside a row's slots, the gradient of its logits is exp(z) times one number r. So the GEMM's
// epilogue stores E = 2^(z · log2(e) / T - offset) in bf16, sums it in f32, and takes the slots'
// logits aside. Once the row is solved, the slots' entries are patched and r goes into the small
// operands. dX = diag(r) · (E · W) and dW = Eᵀ · (diag(r) · X) are then plain GEMMs.

#include <fusel/losses/kernels/row_loss.h>

namespace fusel::kernels {

struct ExpEpilogue {
  static constexpr int tile_columns = 256;

  Index rows, vocab, hidden_size;
  Rows hidden;         // X is [rows, hidden_size], and ends up multiplied by r.
  Rows weight;         // W is [vocab, hidden_size].
  Rows out;            // E is [rows, vocab] with room for whole tiles, or null without a gradient.
  float* row_factors;  // This gets r.
  float scale;         // The head's scale must be positive.
  void* scratch;

  constexpr Index tiles() const { return ceil_div(vocab, tile_columns); }
  static constexpr Index scratch_bytes(Index rows, Index vocab, int k) {
    return rows * (ceil_div(vocab, tile_columns) * 12 + (k + 1L) * 8 + 4);
  }
};

/// Does for one chunk what a GEMM followed by row_loss() would. The objective has one
/// temperature, and neither smoothing nor metrics. Rows are contiguous and aligned to 16 bytes.
void exp_epilogue_loss(Stream stream, const RowLoss& loss, const ExpEpilogue& args);

/// What its three kernels hand on, all with a row for each row of the chunk.
struct ExpScratch {
  /// Packs a slot as an entry of its tile's list. A negative entry ends the list.
  static constexpr int entry(int slot, int column) { return slot << 8 | column % 256; }

  struct alignas(8) Partial {
    float offset, sum;  // The tile's columns outside the slots add up to sum * 2^offset.
  };

  Partial* partials;  // [tiles]
  int* first_entry;   // [tiles]
  int* next_entry;    // [slots]
  float* captured;    // [slots] This is X · Wᵀ at each slot's column.
  float* shift;       // This whole number is the offset of every tile that is near enough to it.
  int slots;
  float to_exponent;  // It is scale · log2(e) / T.
};

void exp_gemm(Stream stream, const ExpEpilogue& args, const ExpScratch& scratch);

}  // namespace fusel::kernels
