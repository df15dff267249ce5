#pragma once

#include <fusel/tensor/backend/span.h>
#include <fusel/tensor/stream.h>

namespace fusel::kernels {

/// Row-major, or column-major if `transposed`.
struct Matrix {
  Span base;
  bool transposed;
  Index leading, batch_stride;
};

/// c = alpha * a · b + beta * c, with a [m, k], b [k, n] and c [m, n] row-major. No size is 0.
struct Gemm {
  Index batch, m, n, k;
  Matrix a, b, c;
  double alpha, beta;
};

void gemm(Device device, const Gemm& args);
void gemm_on_gpu(Stream stream, const Gemm& args);

/// Any of these may be null.
struct GemmEpilogue {
  const void *bias = nullptr, *addend = nullptr;                // The addend is laid out as c is.
  const float *row_scales = nullptr, *column_scales = nullptr;  // of a · b in FP8: both or neither
};

/// c = alpha * a · b + bias + addend in one GEMM. The operands have 16 bits, or are booleans that
/// stand for E4M3. It returns false, having done nothing, if cuBLAS has no such kernel.
bool gemm_with_epilogue(Stream stream, Gemm args, const GemmEpilogue& epilogue);

}  // namespace fusel::kernels
