#include <fusel/autograd/tape.h>
#include <fusel/ops/arithmetic.h>
#include <fusel/ops/detail/attention.h>
#include <fusel/ops/detail/raw.h>
#include <fusel/ops/reduce.h>

#include <algorithm>
#include <cmath>
#include <future>
#include <random>

namespace fusel {
namespace {

/// [1, time, heads, head_dim] with a deviation of 1, in tokens that are `stride` apart.
Tensor drawn_heads(std::minstd_rand& random, const AttentionProblem& p, Int heads, Int stride) {
  std::vector<float> values(p.time * stride);
  std::uniform_real_distribution<float> uniform(-std::numbers::sqrt3_v<float>,
                                                std::numbers::sqrt3_v<float>);
  for (float& value : values) value = uniform(random);
  return alias(from_vector(values).to(p.device).to(p.dtype), {1, p.time, heads, p.head_dim},
               {p.time * stride, stride, p.head_dim, 1});
}

bool compare_gradients(const FlashAttention& plan, const AttentionProblem& p, Int q_stride,
                       Int kv_stride) {
  // A generator of its own leaves the user's draws as they are.
  std::minstd_rand random;
  const auto drawn = [&] {
    return Qkv{drawn_heads(random, p, p.heads, q_stride),
               drawn_heads(random, p, p.kv_heads, kv_stride),
               drawn_heads(random, p, p.kv_heads, kv_stride)};
  };
  const Qkv inputs = drawn(), grads = drawn();
  // Scores far from 1 would make the gradients cancel.
  inputs.q.mul_(std::clamp(1 / std::abs(p.scale * std::sqrt(p.head_dim)), 1e-2, 1e2));
  const Tensor upstream = drawn_heads(random, p, p.heads, p.heads * p.head_dim),
               out = empty_like(upstream);
  plan.backward(inputs, out, plan.forward(inputs, out), upstream, grads);

  Tensors wide;
  for (const Tensor& x : {inputs.q, inputs.k, inputs.v})
    wide.push_back(x.to(DType::f32).requires_grad_());
  const Tensors exact = grad(tiled_attention(wide[0], wide[1], wide[2], p), wide,
                             {.grad_output = upstream.to(DType::f32)});
  // Rounding gives errors of 3e-3, and the faults that we have seen 0.1 or more. In a window of one
  // token the gradients of q and k are 0, so v's sets a floor.
  const double least = 0.03 * norm(exact[2]).item<double>();
  return std::ranges::equal(std::array{grads.q, grads.k, grads.v}, exact,
                            [=](const Tensor& a, const Tensor& b) {
                              return norm(a.to(DType::f32) - b).item<double>() <=
                                     0.03 * std::max(norm(b).item<double>(), least);
                            });
}

}  // namespace

bool has_right_gradients(const FlashAttention& plan, const AttentionProblem& problem, Int q_stride,
                         Int kv_stride) {
  // A thread of its own is outside any NoGrad, checkpoint() or backward pass of the caller's.
  const auto compare = [&, stream = current_stream(problem.device)] {
    const StreamGuard guard(stream);  // The plan's offsets are on their way in this stream.
    return compare_gradients(plan, problem, q_stride, kv_stride);
  };
  return std::async(std::launch::async, compare).get();
}

}  // namespace fusel
