#include <fusel/losses/detail/reference.h>
#include <fusel/losses/logits.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/linear.h>
#include <fusel/ops/unary.h>
#include <fusel/ops/views.h>

namespace fusel {
namespace losses {

Tensor scale_and_cap(const Tensor& projected, double scale, double softcap) {
  Tensor z = scale == 1 ? projected : projected * scale;
  if (softcap == 0) return z;
  // The cap would make -softcap of -inf, and so give mass to a column that cannot occur.
  return where(z == -kernels::infinity<double>(), z, softcap * tanh(z / softcap));
}

Tensor head_logits(const Side& head, const Tensor& hidden, Index vocab, DType dtype) {
  const auto cut = [&](const Tensor& x) {
    return x.defined() && x.size(0) != vocab ? narrow(x, 0, 0, vocab) : x;
  };
  return scale_and_cap(linear(hidden, cut(head.weight), cut(head.bias), dtype), head.scale,
                       head.softcap);
}

}  // namespace losses

Tensor logits(const Head& head) {
  const losses::Problem p = losses::make_problem("logits", head, nullptr, {});
  return losses::head_logits(p.student, head.hidden, p.vocab, p.compute);
}

}  // namespace fusel
