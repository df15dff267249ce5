// Threads share out blocks of c, and Eigen multiplies panels for each. 16-bit operands are widened
// one panel at a time, so no whole f32 copy exists, and c is rounded once.

#include <fusel/ops/kernels/gemm.h>
#include <fusel/tensor/backend/launch.h>

#define EIGEN_DONT_PARALLELIZE
#include <Eigen/Core>
#include <omp.h>

#include <vector>

namespace fusel::kernels {
namespace {

constexpr Index panel_depth = 256;

template <class T, int Order>
using Panel = Eigen::Map<const Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Order>, 0,
                         Eigen::OuterStride<>>;

struct Region {
  Index batch, row, rows, col, cols;
};

Span corner(const Matrix& x, Region at) {
  return x.base.at(at.batch * x.batch_stride +
                   (x.transposed ? at.col * x.leading + at.row : at.row * x.leading + at.col));
}

/// Calls f with a region of x as an Eigen matrix of T.
template <class T, class F>
void with_panel(const Matrix& x, Region at, std::vector<T>& widened, F f) {
  const Span first = corner(x, at);
  const auto* data = static_cast<const T*>(first.data);
  Index leading = x.leading;
  if (first.dtype != dtype_of<T>()) {
    const Index lines = x.transposed ? at.cols : at.rows;
    leading = x.transposed ? at.rows : at.cols;
    widened.resize(lines * leading);
    for (Index i = 0; i < lines; ++i) {
      Row<T, cpu_width, OneThread>{i, leading, {}}.map(
          {&widened[i * leading], dtype_of<T>()}, [](T v) { return v; }, first.at(i * x.leading));
    }
    data = widened.data();
  }
  const Eigen::OuterStride<> stride(leading);
  x.transposed ? f(Panel<T, Eigen::ColMajor>(data, at.rows, at.cols, stride))
               : f(Panel<T, Eigen::RowMajor>(data, at.rows, at.cols, stride));
}

template <class T>
void multiply_block(const Gemm& g, Region at) {
  thread_local std::vector<T> left, right, sums;
  sums.assign(at.rows * at.cols, 0);
  Eigen::Map<Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>> block(
      sums.data(), at.rows, at.cols);
  for (Index start = 0; start < g.k; start += panel_depth) {
    const Index depth = std::min(panel_depth, g.k - start);
    with_panel(g.a, {at.batch, at.row, at.rows, start, depth}, left, [&](const auto& a) {
      with_panel(g.b, {at.batch, start, depth, at.col, at.cols}, right,
                 [&](const auto& b) { block.noalias() += a * b; });
    });
  }
  const auto alpha = static_cast<T>(g.alpha), beta = static_cast<T>(g.beta);
  for (Index i = 0; i < at.rows; ++i) {
    const Row<T, cpu_width, OneThread> row{i, at.cols, {}};
    const Span sum{&block(i, 0), dtype_of<T>()}, c = corner(g.c, at).at(i * g.c.leading);
    if (beta == 0) {
      row.map(c, [=](T s) { return alpha * s; }, sum);
    } else {
      row.map(c, [=](T s, T old) { return alpha * s + beta * old; }, sum, c);
    }
  }
}

}  // namespace

void gemm(Device device, const Gemm& args) {
  if constexpr (runtime::built_with_cuda) {
    if (device.is_cuda()) return gemm_on_gpu(current_stream(device), args);
  }
  // Blocks that fit the L2 cache, halved until the threads have even shares.
  Index down = ceil_div(args.m, 384), across = ceil_div(args.n, 384);
  const Index threads = omp_get_max_threads();
  const auto blocks = [&] { return args.batch * down * across; };
  while (blocks() % threads != 0 && blocks() < 4 * threads &&
         std::max(args.m / down, args.n / across) >= 64) {
    (args.m / down > args.n / across ? down : across) *= 2;
  }
  parallel_for(blocks(), args.batch * args.m * args.n * args.k / 16, [&](Index i) {
    const Index r = i % down, c = i / down % across;
    const Index row = args.m * r / down, col = args.n * c / across;
    const Region at{i / down / across, row, args.m * (r + 1) / down - row, col,
                    args.n * (c + 1) / across - col};
    args.a.base.dtype == DType::f64 ? multiply_block<double>(args, at)
                                    : multiply_block<float>(args, at);
  });
}

}  // namespace fusel::kernels
