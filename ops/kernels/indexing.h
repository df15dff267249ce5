#pragma once

#include <fusel/tensor/backend/fault.h>
#include <fusel/tensor/backend/layout.h>

namespace fusel::kernels {

/// Moves `values`, which have the index's shape, out of or into the table. Along dimension 1:
///
///   gather   values[i][j] = table[i][index[i][j]]
///   put      table[i][index[i][j]] = values[i][j]
///   add      the same with +=, which is atomic on a GPU
///
/// Only values that differ in j alone can land on one element. So if the layout leaves j out, and
/// each thread takes all its `steps` in turn, they land in the same order on every run.
struct Indexed {
  static constexpr bool integers = true, scattered = true;
  enum class Move : std::uint8_t { gather, put, add };

  Move move;
  Layout layout;              // the table's has stride 0 along the indexed dimension
  std::array<Span, 3> bases;  // index, values, table; for `add` the table has the compute type
  Index size, stride;         // of the table's indexed dimension
  Index steps, index_step, values_step;  // The last two are strides along that dimension.
  ErrorFlag fault;

  /// Threads of the CPU would race for an element.
  bool serial() const { return move != Move::gather; }

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    const auto [index, values, table] = layout.row(tile.row, bases);
    for (Index step = 0; step < steps; ++step)
      move_run(tile, index.at(step * index_step), values.at(step * values_step), table);
  }

  template <class T, int Width>
  FUSEL_HD void move_run(Tile<T, Width> tile, Span index, Span values, Span table) const {
    for (Index i = tile.first; i < tile.first + tile.count; ++i) {
      const auto id = index.template get<Index>(i);
      if (id < 0 || id >= size) {
        fault.raise(static_cast<double>(id), size);
        if (move == Move::gather) values.set(i, not_a_number<T>());
        continue;
      }
      const Span element = table.at(i * table.stride + id * stride);
      if (move == Move::gather) {
        values.set(i, element.get<T>(0));
      } else if (move == Move::put) {
        element.set(0, values.template get<T>(i));
      } else {
        add(static_cast<T*>(element.data), values.template get<T>(i));
      }
    }
  }

  template <class T>
  FUSEL_HD static void add(T* to, T value) {
#ifdef __CUDA_ARCH__
    using Atom = std::conditional_t<std::is_integral_v<T>, unsigned long long, T>;
    atomicAdd(reinterpret_cast<Atom*>(to), static_cast<Atom>(value));
#else
    *to += value;
#endif
  }
};

}  // namespace fusel::kernels
