#include <fusel/ops/arithmetic.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/indexing.h>
#include <fusel/ops/reduce.h>
#include <fusel/ops/sampling.h>
#include <fusel/ops/unary.h>
#include <fusel/tensor/random.h>

#include <bit>

namespace fusel {

Tensor dropout(const Tensor& x, double p, bool training) {
  require_floating("dropout", x);
  if (!(p >= 0 && p <= 1)) fail("dropout: p must be in [0, 1], but is {}", p);
  if (!training || p == 0) return x;
  return where(rand(x.shape(), DType::f32, x.device()) < p, 0, p < 1 ? x / (1 - p) : x);
}

Tensor multinomial(const Tensor& weights, Int num_samples, bool replacement) {
  const char* op = "multinomial";
  require_floating(op, weights, "weights");
  if (weights.dim() < 1 || weights.dim() > 2)
    fail("{}: weights must be [V] or [rows, V], not {}", op, weights.shape());
  if (num_samples < 1) fail("{}: num_samples must be at least 1, but is {}", op, num_samples);
  // The draws are in f64, or each of 100,000 unlikely columns would have a chance of 2⁻²⁴ at least.
  const Tensor w = weights.detach().to(DType::f64);
  if (sum(logical_and(w >= 0, w < kernels::infinity<double>())).item<Int>() < w.numel())
    fail("{}: the weights must be finite and not negative", op);
  const Int needed = replacement ? 1 : num_samples;
  if (sum(sum(w > 0, -1) < needed).item<bool>())
    fail("{}: a row has fewer than {} weights above 0", op, needed);

  // The k largest of weight / E, with E from the exponential distribution, are k draws in turn.
  if (!replacement)
    return topk(w / -log(rand(w.shape(), DType::f64, w.device())), num_samples).indices;

  const Tensor sums = cumsum(w, -1);
  const Shape shape = w.shape().with(w.dim() - 1, num_samples);
  return search_sorted(sums, rand(shape, DType::f64, w.device()) * narrow(sums, -1, -1, 1));
}

Tensor search_sorted(const Tensor& sums, const Tensor& values) {
  const Int columns = sums.size(-1);
  Tensor found = zeros(values.shape(), DType::i64, values.device());
  for (auto step = std::bit_floor<std::uint64_t>(columns); step > 0; step /= 2) {
    const Tensor next = minimum(found + step, columns - 1);
    found = where(gather(sums, -1, maximum(next - 1, 0)) <= values, next, found);
  }
  return found;
}

}  // namespace fusel
