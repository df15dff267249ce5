#pragma once
// Small products of bf16 matrices on the tensor cores of Ampere and later.

#include <fusel/tensor/backend/cuda/launch.cuh>

namespace fusel::kernels {

using Words = std::array<std::uint32_t, 4>;

/// d += a · b, of [16, 16] and [16, 8]. With g = lane / 4 and t = lane % 4, a lane has rows g and
/// g + 8 of a and d, column g of b, terms 2t, 2t + 1, 2t + 8 and 2t + 9, and columns 2t, 2t + 1 of
/// d.
__device__ inline void mma(std::array<float, 4>& d, Words a, std::uint32_t b0, std::uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ inline float2 load_pair(const BFloat16* from) {
  float2 pair;
  widen<float, 2>(&pair.x, from);
  return pair;
}

__device__ inline void store_pair(BFloat16* to, float a, float b) {
  *reinterpret_cast<std::uint32_t*>(to) = BFloat16::pair(a, b);
}

/// A matrix in shared memory, or its transpose, as an operand.
template <int Rows, int Cols, bool Transposed>
struct MatrixView {
  static constexpr int stride = (Transposed ? Rows : Cols) + 8;
  const BFloat16* data;

  __device__ MatrixView<Cols, Rows, !Transposed> t() const { return {data}; }

  /// The 16 × 16 elements from this place on, as mma() takes its `a`.
  __device__ Words piece(int row, int col) const {
    const int lane = threadIdx.x % 32;
    const auto at = static_cast<unsigned>(__cvta_generic_to_shared(
        data + (Transposed ? (col + lane / 16 * 8 + lane % 8) * stride + row + lane / 8 % 2 * 8
                           : (row + lane % 16) * stride + col + lane / 16 * 8)));
    Words w;
#define FUSEL_LDMATRIX(how)                                                              \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])                          \
               : "r"(at)                                                                 \
               : "memory")
    if constexpr (Transposed) FUSEL_LDMATRIX(".trans");
    if constexpr (!Transposed) FUSEL_LDMATRIX("");
#undef FUSEL_LDMATRIX
    return w;
  }
};

/// Each row is padded, so that eight rows start in different banks.
template <int Rows, int Cols>
struct SharedMatrix {
  alignas(16) BFloat16 at[Rows][Cols + 8];

  __device__ MatrixView<Rows, Cols, false> operator*() const { return {at[0]}; }
  __device__ MatrixView<Cols, Rows, true> t() const { return {at[0]}; }
};

/// A matrix of f32 sums in the registers of a block, whose eight warps lie two down and four
/// across.
template <int Rows, int Cols>
class BlockSums {
  static constexpr int down = Rows / 32, across = Cols / 32;  // mma()'s results in each warp

 public:
  /// *this += a · b
  template <int Terms, bool A, bool B>
  __device__ BlockSums& add(MatrixView<Rows, Terms, A> a, MatrixView<Terms, Cols, B> b) {
    kernels::each<Terms / 16>([&](int k) {
      Words left[down];
      kernels::each<down>([&](int i) { left[i] = a.piece(first_row() + 16 * i, 16 * k); });
      kernels::each<across / 2>([&](int j) {
        const Words right = b.t().piece(first_col() + 16 * j, 16 * k);
        kernels::each<down>([&](int i) {
          mma(d_[i][2 * j], left[i], right[0], right[2]);
          mma(d_[i][2 * j + 1], left[i], right[1], right[3]);
        });
      });
    });
    return *this;
  }

  /// Calls f(row, col, a, b) for each of this thread's pairs of neighbours, which f may change.
  template <class F>
  __device__ BlockSums& each_pair(F f) {
    kernels::each<2 * down>([&](int i) { in_row(i, f); });
    return *this;
  }

  /// Replaces each element x by f(row, col, x).
  template <class F>
  __device__ BlockSums& map(F f) {
    return each_pair(
        [&](int row, int col, float& a, float& b) { a = f(row, col, a), b = f(row, col + 1, b); });
  }

  __device__ void store(SharedMatrix<Rows, Cols>& to) {
    each_pair([&](int row, int col, float a, float b) { store_pair(&to.at[row][col], a, b); });
  }

  /// The dot product of each row with that of `other` is the sum of that row's four `parts`.
  __device__ void dot_rows(const SharedMatrix<Rows, Cols>& other, float (&parts)[Rows][4]) {
    kernels::each<2 * down>([&](int i) {
      float sum = 0;
      in_row(i, [&](int row, int col, float a, float b) {
        const float2 pair = load_pair(&other.at[row][col]);
        sum += a * pair.x + b * pair.y;
      });
      sum = over_quad(sum, Add{});
      if (threadIdx.x % 4 == 0) parts[row_of(i)][threadIdx.x / 32 % 4] = sum;
    });
  }

 private:
  __device__ static int first_row() { return threadIdx.x / 128 * (Rows / 2); }
  __device__ static int first_col() { return threadIdx.x / 32 % 4 * (Cols / 4); }
  __device__ static int row_of(int i) { return first_row() + 8 * i + threadIdx.x % 32 / 4; }

  template <class F>
  __device__ void in_row(int i, F&& f) {
    kernels::each<across>([&](int j) {
      std::array<float, 4>& d = d_[i / 2][j];
      f(row_of(i), first_col() + 8 * j + threadIdx.x % 4 * 2, d[i % 2 * 2], d[i % 2 * 2 + 1]);
    });
  }

  std::array<float, 4> d_[down][across]{};
};

}  // namespace fusel::kernels
