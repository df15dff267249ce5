#pragma once

#include <fusel/tensor/backend/tile.h>
#include <fusel/tensor/kernels/functions.h>
#include <fusel/tensor/stream.h>

namespace fusel::kernels {

/// y = f(a) · b, from [rows, 2 · size] with the gate a first and then b, to [rows, size].
template <Fn f>
struct Glu {
  Span in, out;
  Index size;

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    const Span gate = in.at(tile.row * 2 * size);
    tile.map(out.at(tile.row * size), [](T a, T b) { return call<f>(a) * b; }, gate, gate.at(size));
  }
};

/// da = g b f'(a),   db = g f(a)
template <Fn f>
struct GluBackward {
  Span in, upstream, dx;
  Index size;

  template <class T, int Width>
  FUSEL_HD void tile(Tile<T, Width> tile) const {
    const Index gate = tile.row * 2 * size;
    const auto run = [&](Tile<T, Width> tile, Span in, Span upstream, Span dx) {
      auto a = tile.load(in.at(gate)), b = tile.load(in.at(gate + size));
      const auto g = tile.load(upstream.at(tile.row * size));
      tile.each([&](int k) {
        const T da = call<derivative_of(f)>(g[k] * b[k], a[k]);
        b[k] = g[k] * call<f>(a[k]);
        a[k] = da;
      });
      tile.store(dx.at(gate), a);
      tile.store(dx.at(gate + size), b);
    };
    tile.specialize(run, in, upstream, dx);
  }
};

/// SwiGLU or GeGLU of both = x · [gate; up]ᵀ in one GEMM, for Hopper. All are contiguous bf16, and
/// their rows are aligned to 16 bytes.
struct GluGemm {
  Span x, gate, up;
  Span both, out;  // Either may be null.
  Index rows, hidden_size, size;
  bool gelu = false;  // in its tanh form

  /// In a mixture, each block of rows has its own expert, whose weights follow the one before's.
  static constexpr Index block = 256;
  Index experts = 1;
  const int* blocks = nullptr;                                  // as in PlaceChoices
  const float *row_scales = nullptr, *weight_scales = nullptr;  // if x and the weights are in FP8
};

void glu_gemm(Stream stream, const GluGemm& args);

}  // namespace fusel::kernels
