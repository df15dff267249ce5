#include <fusel/losses/distances.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/reduce.h>
#include <fusel/ops/unary.h>

namespace fusel {
namespace {

std::pair<Tensor, Tensor> widened(const char* op, const Tensor& a, const Tensor& b) {
  require_floating(op, a, "a");
  require_floating(op, b, "b");
  require_same_device(op, a, "a", b, "b");
  const Shape shape = broadcast_shapes(op, a.shape(), b.shape());
  const DType dtype = compute_dtype(promote(a.dtype(), b.dtype()));
  return {expand(a.to(dtype), shape), expand(b.to(dtype), shape)};
}

}  // namespace

Tensor mse_loss(const Tensor& a, const Tensor& b, Reduction reduction) {
  const auto [x, y] = widened("mse_loss", a, b);
  Tensor squares = pow(x - y, 2);
  if (reduction == Reduction::none) return squares;
  return reduction == Reduction::sum ? sum(squares) : mean(squares);
}

Tensor cosine_similarity(const Tensor& a, const Tensor& b, int dim, double eps) {
  const char* op = "cosine_similarity";
  const auto [x, y] = widened(op, a, b);
  dim = wrap_dim(op, dim, x);
  if (!(eps >= 0)) fail("{}: eps must not be negative, but is {}", op, eps);
  return sum(x * y, dim) / clamp(norm(x, 2, dim), eps) / clamp(norm(y, 2, dim), eps);
}

}  // namespace fusel
