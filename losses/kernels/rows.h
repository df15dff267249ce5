#pragma once
// How the loss kernels find a row of each operand.

#include <fusel/tensor/backend/tile.h>

namespace fusel::kernels {

/// A row's number in the whole batch, and in the chunk being worked on.
struct RowId {
  Index batch, chunk;
};

/// Entries [first, first + count) of a list of rows; of 0, 1, 2, ... if `order` is null.
struct Chunk {
  const Index* order;
  Index first, count;

  FUSEL_HD RowId operator[](Index i) const {
    return {order != nullptr ? order[first + i] : first + i, i};
  }
};

/// A [sequences, length, columns] array with any strides, which holds the batch or just one chunk.
struct RowSpans {
  Span base{};
  Index row_stride = 0;
  Index length = 0, sequence_stride = 0;  // `length` is 0 if all the rows are evenly spaced.
  bool of_chunk = false;

  FUSEL_HD explicit operator bool() const { return static_cast<bool>(base); }

  FUSEL_HD Span operator[](RowId id) const {
    const Index row = of_chunk ? id.chunk : id.batch;
    if (length == 0) return base.at(row * row_stride);
    const auto sequence = static_cast<unsigned>(row) / static_cast<unsigned>(length);
    return base.at(sequence * sequence_stride + (row - sequence * length) * row_stride);
  }
};

/// Rows of logits as a GEMM has left them. Loading applies z = softcap · tanh((x + bias_scale ·
/// bias) / softcap), which saves the bias and the softcap a pass of their own.
struct Source {
  RowSpans rows{};
  Span bias{};
  double bias_scale = 1, softcap = 0;

  FUSEL_HD bool unfinished() const { return bias || softcap > 0; }

  /// A tile of the finished logits of `row`.
  template <class T, int Width>
  FUSEL_HD auto load(Tile<T, Width> tile, Span row) const {
    auto z = tile.load(row);
    if (bias) {
      const auto b = tile.load(bias);
      tile.each([&, scale = T(bias_scale)](int k) { z[k] += scale * b[k]; });
    }
    if (softcap > 0) {
      tile.each([&, cap = T(softcap)](int k) {
        const T capped = cap * fast_tanh(z[k] / cap);
        z[k] = z[k] == -infinity<T>() ? z[k] : capped;
      });
    }
    return z;
  }

  template <class T>
  FUSEL_HD T get(RowId id, Index column) const {
    return unfinished() ? finished<T>(id, column) : rows[id].get<T>(column);
  }

 private:
  template <class T>
  FUSEL_HD_CALLED T finished(RowId id, Index column) const {
    return load(Tile<T, 1>{0, column, 1}, rows[id])[0];
  }
};

}  // namespace fusel::kernels
