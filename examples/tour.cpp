// The code of docs/tensors.md.

#include <fusel/fusel.h>

#include <iostream>

using namespace fusel;

Tensor square(const Tensor& x) {
  return record("square", x.detach() * x.detach(), {.inputs = {x}, .saved = {x}},
                [](const Backward& pass) { return Grads{2 * pass.saved(0) * pass.grad()}; });
}

int main() {
  manual_seed(0);
  const Device device = Device::best();  // or Device::cpu(), Device::cuda(0)
  Tensor a = from_vector(std::vector<float>{1, 2, 3, 4}, {2, 2}).to(device);
  Tensor w = randn({8, 2}, DType::f32, device).requires_grad_();
  Tensor y = sum(log_softmax(linear(a, w), -1));
  std::cout << Tape(y) << '\n' << transpose(a, 0, 1) << '\n';
  y.backward();
  std::vector<double> g = w.grad().to_vector<double>();  // from any dtype, device and strides
  std::cout << y.item<double>() << ' ' << g[0] << '\n';

  const auto squared = [](const std::vector<Tensor>& x) { return square(x[0]); };
  gradcheck(squared, {randn({3}).requires_grad_()});
}
