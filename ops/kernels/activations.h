#pragma once

#include <fusel/tensor/backend/tile.h>
#include <fusel/tensor/kernels/functions.h>
#include <fusel/tensor/stream.h>

namespace fusel::kernels {

/// y = a σ(a) · b, from [rows, 2 · size] with the gate a first and then b, to [rows, size].
struct SwiGlu {
  Span in, out;
  Index size;

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    const Span gate = in.at(tile.row * 2 * size);
    tile.map(
        out.at(tile.row * size), [](T a, T b) { return a * sigmoid(a) * b; }, gate, gate.at(size));
  }
};

/// da = g b σ(a) (1 + a (1 - σ(a))),   db = g a σ(a)
struct SwiGluBackward {
  Span in, upstream, dx;
  Index size;

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    const Index gate = tile.row * 2 * size;
    auto a = tile.load(in.at(gate)), b = tile.load(in.at(gate + size));
    const auto g = tile.load(upstream.at(tile.row * size));
    tile.each([&](int k) {
      const T s = sigmoid(a[k]), da = g[k] * b[k] * s * (1 + a[k] * (1 - s));
      b[k] = g[k] * a[k] * s;
      a[k] = da;
    });
    tile.store(dx.at(gate), a);
    tile.store(dx.at(gate + size), b);
  }
};

/// SwiGlu of both = x · [gate; up]ᵀ in one GEMM, for Hopper. All are contiguous bf16, and their
/// rows are aligned to 16 bytes.
struct SwiGluGemm {
  Span x, gate, up;
  Span both, out;  // `both` may be null.
  Index rows, hidden_size, size;
};

void swiglu_gemm(Stream stream, const SwiGluGemm& args);

}  // namespace fusel::kernels
