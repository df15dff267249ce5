// What a training step relies on at sizes that the case table does not reach.

#include <fusel/ops/detail/attention.h>
#include <fusel/ops/detail/projection.h>
#include <fusel/tensor/backend/runtime.h>

#include "support.h"

namespace fusel::test {
namespace {

using Int = std::int64_t;

ON_EACH_DEVICE(Step);

TEST_P(Step, LinearWithEpiloguesAndAnOddVocabulary) {
  for (const Int out : {1280, 1283}) {
    Tensors own, exact;
    for (const Shape& shape : {Shape{70, out}, Shape{70, 64}, Shape{out, 64}, Shape{out}}) {
      own.push_back(leaf(normal(shape, 1, DType::bf16)));
      exact.push_back(leaf(own.back().to(DType::f64)));
    }
    const Tensor y = add_linear(own[0], own[1], own[2], own[3]),
                 upstream = normal(y.shape(), 1, DType::bf16);
    const Tensor expected = exact[0] + matmul(exact[1], transpose(exact[2], 0, 1)) + exact[3];
    EXPECT_TRUE(y.is_contiguous());
    EXPECT_LT(relative_error(y, values(expected)), 3e-3);
    EXPECT_LT(
        relative_error(linear(own[1], own[2], own[3], DType::f32), values(expected - exact[0])),
        1e-6);
    y.backward(upstream);
    expected.backward(upstream);
    for (int i = 0; i < 4; ++i)
      EXPECT_LT(relative_error(own[i].grad(), values(exact[i].grad())), 3e-3) << i;
  }
}

TEST_P(Step, GluInTheEpilogue) {
  std::vector<std::array<Int, 3>> sizes{{1030, 40, 72}};
  // These give each block several tiles, with fewer steps than boxes to send and with more.
  if (device.is_cuda()) sizes.insert(sizes.end(), {{4099, 136, 1416}, {4096, 896, 1280}});
  for (const auto& [rows, hidden, size] : sizes) {
    for (const Activation activation : {Activation::silu, Activation::gelu_tanh}) {
      Tensors own{leaf(normal({1, rows, hidden}, 1, DType::bf16))}, exact;
      for (int i = 0; i < 2; ++i)
        own.push_back(leaf(normal({size, hidden}, 2 / std::sqrt(hidden), DType::bf16)));
      for (const Tensor& x : own) exact.push_back(leaf(x.to(DType::f32)));
      const Tensor y = linear_glu(own[0], {own[1], own[2]}, {}, activation),
                   upstream = normal(y.shape(), 1, DType::bf16);
      const Tensor expected =
          activate(linear(exact[0], exact[1]), activation) * linear(exact[0], exact[2]);
      const bool on_hopper = runtime::hopper_kernels(device);
      EXPECT_EQ(to_string(Tape(y)).find("glu_gemm") != std::string::npos, on_hopper);
      EXPECT_LT(relative_error(y, values(expected)), 4e-3);
      y.backward(upstream);
      expected.backward(upstream);
      for (int i = 0; i < 3; ++i)
        EXPECT_LT(relative_error(own[i].grad(), values(exact[i].grad())), 4e-3) << i;
      const NoGrad no_grad;
      EXPECT_TRUE(values(linear_glu(own[0], {cat({own[1], own[2]})}, {}, activation)) == values(y));
    }
  }
}

TEST_P(Step, AGateWithAScaledProjectionAndAResidual) {
  std::vector<std::array<Int, 3>> sizes{{1030, 40, 72}, {1030, 72, 96}};
  if (device.is_cuda()) sizes.insert(sizes.end(), {{8195, 136, 1440}, {8192, 1152, 1280}});
  for (const auto& [rows, hidden, size] : sizes) {
    for (const Activation activation : {Activation::silu, Activation::gelu_tanh}) {
      Tensors own{leaf(normal({rows, hidden}, 1, DType::bf16))}, exact;
      for (const Shape& shape : {Shape{2 * size, hidden}, Shape{hidden, size}})
        own.push_back(leaf(normal(shape, 2 / std::sqrt(shape[1]), DType::bf16)));
      for (const Tensor& x : own) exact.push_back(leaf(x.to(DType::f32)));
      const Tensor y = project(linear_glu(own[0], {own[1]}, {}, activation), Tensors{own[2]}, {},
                               own[0], 0.7),
                   expected =
                       exact[0] +
                       0.7 * linear(linear_glu(exact[0], {exact[1]}, {}, activation), exact[2]),
                   upstream = normal(y.shape(), 1, DType::bf16);
      EXPECT_EQ(to_string(Tape(y)).find("glu_gemm") != std::string::npos,
                runtime::hopper_kernels(device));
      EXPECT_LT(relative_error(y, values(expected)), 4e-3);
      for (const Tensor& result : {y, expected}) result.backward(upstream);
      for (int i = 0; i < 3; ++i)
        EXPECT_LT(relative_error(own[i].grad(), values(exact[i].grad())), 5e-3) << size << " " << i;
    }
  }
}

TEST_P(Step, NormAndRotaryInOneKernel) {
  struct Case {
    Int heads, kv_heads, head_dim, pairs, normed;  // The last is 0, 1 or all of the query heads.
  };
  for (const Case c : {Case{16, 8, 128, 64, 1}, Case{4, 1, 256, 32, 1}, Case{3, 2, 48, 24, 3},
                       Case{9, 3, 64, 32, 0}, Case{2, 1, 16, 0, 1}}) {
    const Int time = device.is_cuda() ? 1001 : 11;
    const Shape shape{2, time, c.heads + 2 * c.kv_heads, c.head_dim};
    Tensors own{leaf(normal(shape, 3, DType::bf16))}, exact;
    for (const Int heads : {c.normed, std::min(c.normed, c.kv_heads)}) {
      if (heads > 0) own.push_back(leaf(normal({heads * c.head_dim}, 0.3, DType::bf16)));
    }
    for (const Tensor& x : own) exact.push_back(leaf(x.to(DType::f32)));
    const Tensor angles = normal({time, c.pairs}), upstream = normal(shape, 1, DType::bf16);
    const auto run = [&](const Tensors& x, NormRotaryOptions o) {
      if (c.normed > 0) o.q_weight = x[1], o.k_weight = x[2], o.eps = 0.5, o.offset = 1;
      if (c.pairs > 0) o.cos = cos(angles), o.sin = sin(angles);
      Tensor input = x[0] * 1;  // Nothing else holds it, so it may be overwritten.
      return norm_rotary(std::move(input), o);
    };
    const Tensor y = run(own, {c.kv_heads}), expected = run(exact, {c.kv_heads});
    EXPECT_EQ(to_string(Tape(y)).find("norm_rotary") != std::string::npos, device.is_cuda());
    EXPECT_LT(relative_error(y, values(expected)), 3e-3);
    for (const Tensor& result : {y, expected}) result.backward(upstream);
    for (std::size_t i = 0; i < own.size(); ++i)
      EXPECT_LT(relative_error(own[i].grad(), values(exact[i].grad())), 4e-3) << c.head_dim << i;

    const NoGrad no_grad;
    const Tensor keys =
                     zeros({time / 8 + 1, c.kv_heads, cache_block, c.head_dim}, y.dtype(), device),
                 cached_values = zeros_like(keys),
                 slots = 2 * time - arange(2 * time, DType::i64, device);
    EXPECT_TRUE(values(run(own, {.kv_heads = c.kv_heads,
                                 .keys = keys,
                                 .values = cached_values,
                                 .slots = slots})) == values(y));
    const auto stored = [&](const Tensor& cache) {
      return values(index_select(flatten(transpose(cache, 1, 2), 0, 1), 0, slots));
    };
    EXPECT_TRUE(stored(keys) == values(split_heads(y, c.kv_heads).k));
    EXPECT_TRUE(stored(cached_values) == values(split_heads(y, c.kv_heads).v));
  }
}

TEST_P(Step, GradientsAddInPlaceInF32) {
  const Tensor x = normal({16, 256}, 1, DType::bf16), upstream = normal({16, 512}, 1, DType::bf16);
  const Tensors weights{leaf(normal({256, 256}, 1, DType::bf16)),
                        leaf(normal({256, 256}, 1, DType::bf16))};
  for (const Tensor& w : weights) w.set_grad(zeros(w.shape(), DType::f32, device));
  for (int i = 0; i < 100; ++i) {
    const Tensor y = packed_linear(x, weights);
    ASSERT_LT(peak_of([&] { y.backward(upstream); }), 256 * 256 * 2);
  }
  const Tensor once = matmul(transpose(upstream.to(DType::f64), 0, 1), x.to(DType::f64));
  EXPECT_LT(relative_error(cat({weights[0].grad(), weights[1].grad()}, 0), values(100 * once)),
            1e-5);
}

TEST_P(Step, NormAddsIntoTheResidualsGradientOverManyRows) {
  const Tensor x = leaf(normal({2500, 24})), weight = leaf(normal({24})),
               upstream = normal(x.shape());
  const Tensor inner = x * 2, plain = inner / sqrt(mean(inner * inner, 1, true) + 1e-6) * weight;
  const Tensors expected =
      grad(plain + inner, {x, weight}, {.grad_output = upstream, .retain_graph = true});
  const Tensor normed = rms_norm(inner, weight);
  ((normed + inner * 1) * upstream).backward(ones_like(x));
  EXPECT_LT(relative_error(x.grad(), values(expected[0])), 1e-6);
  EXPECT_LT(relative_error(weight.grad(), values(expected[1])), 1e-5);
}

TEST_P(Step, NormInBf16AtAModelsWidth) {
  for (const Shape& shape : {Shape{5125, 576}, Shape{7, 4096}}) {
    const Tensor x = leaf(normal(shape, 3, DType::bf16)),
                 weight = leaf(normal({shape[1]}, 1, DType::bf16));
    const Tensors wide{leaf(x.to(DType::f64)), leaf(weight.to(DType::f64))};
    const Tensor upstream = normal(shape, 1, DType::bf16), expected = rms_norm(wide[0], wide[1]);
    expected.backward(upstream);
    EXPECT_LT(relative_error(rms_norm(x, weight), values(expected)), 2e-3);
    for (const int passes : {1, 2}) {  // The second pass adds in place.
      rms_norm(x, weight).backward(upstream);
      EXPECT_LT(relative_error(x.grad(), values(passes * wide[0].grad())), 3e-3);
      EXPECT_LT(relative_error(weight.grad(), values(passes * wide[1].grad())), 3e-3);
    }
    const auto as_in_gemma = [&](const Tensors& in) {
      const Tensor y = rms_norm(in[0], in[1], {.offset = 1, .residual = in[0]});
      return Tensors{y, grad(y, {in[0]}, {.grad_output = upstream})[0]};
    };
    const Tensors found = as_in_gemma({x, weight}), wanted = as_in_gemma(wide);
    for (int i = 0; i < 2; ++i) EXPECT_LT(relative_error(found[i], values(wanted[i])), 3e-3);
  }
}

TEST_P(Step, EmbeddingSumsLongRunsInAFixedOrder) {
  const Tensor table = leaf(normal({50, 24})), upstream = normal({9000, 24});
  const Tensor tokens = labels_for({9000}, 50) * labels_for({9000}, 2);  // Half are 0.
  const Tensor found = grad(embedding(table, tokens, -1), {table}, {.grad_output = upstream})[0];
  const Tensor expected =
      scatter_add(zeros({50, 24}, DType::f64, device), 0, expand(unsqueeze(tokens, 1), {9000, 24}),
                  upstream.to(DType::f64));
  select(expected, 0, 49).zero_();
  EXPECT_LT(relative_error(found, values(expected)), 1e-6);
  for (int i = 0; i < 2; ++i) embedding(table, tokens, -1).backward(upstream);
  EXPECT_EQ(values(table.grad()), values(found * 2));
}

TEST_P(Step, ClipAndStepOverManyTensorsIsEachStepAlone) {
  Tensors together, alone;
  double squares = 0;
  for (Int i = 0; i < 70; ++i) {
    const Shape shape{i == 5 ? 0 : i % 9 == 0 ? 16384 * (i / 9) + i % 2 : i};
    const Tensor& p =
        together.emplace_back(leaf(normal(shape, 1, i % 4 == 0 ? DType::bf16 : DType::f32)));
    p.set_grad(normal(shape, 1, i % 8 == 0 ? DType::f32 : p.dtype()));
    squares += std::pow(norm(values(p.grad())), 2);
    alone.push_back(leaf(p.to(DType::f32)));
  }
  // With this eps the update depends on the size of the gradient.
  const nn::AdamWOptions options{.lr = 0.5, .eps = 1e-2};
  for (std::size_t i = 0; i < alone.size(); ++i) {
    alone[i].set_grad(together[i].grad().to(DType::f32) * (3 / std::sqrt(squares)));
    nn::AdamW({alone[i]}, options).step();
  }
  EXPECT_TRUE(close(nn::AdamW(together, options).clip_and_step(3), {std::sqrt(squares)}, 1e-6));
  for (std::size_t i = 0; i < alone.size(); ++i)
    EXPECT_TRUE(close(together[i], values(alone[i]), i % 4 == 0 ? 4e-3 : 1e-6, 1e-6)) << i;

  const Tensor p = leaf(floats({1, 1}, {2}));
  p.set_grad(floats({30, 40}, {2}));
  nn::SGD({p}, {.lr = 1}).clip_and_step(1);
  EXPECT_TRUE(close(p, {0.4, 0.2}, 1e-6));
}

TEST_P(Step, CountedRowsChangesNothingUnlessItIsWrong) {
  const Head head{leaf(normal({300, 64}, 1, DType::bf16)), normal({500, 64}, 1, DType::bf16)};
  const Tensor labels = where(arange(300, DType::i64, device) < 20, -100, labels_for({300}, 500));
  const auto gradient = [&](std::optional<Int> counted) {
    return values(
        grad(cross_entropy(head, labels, {.counted_rows = counted}).value, {head.hidden})[0]);
  };
  EXPECT_EQ(gradient(280), gradient({}));
  for (const Int wrong : {0, 279, 300})
    EXPECT_TRUE(throws([&] { gradient(wrong); }, {"280 rows count", "counted_rows"}));
  EXPECT_TRUE(throws([&] { gradient(301); }, {"there are 300 rows"}));
}

}  // namespace
}  // namespace fusel::test
