// tests/python/test_fp8.py holds whole models to PyTorch's E4M3.

#include <fusel/ops/detail/projection.h>

#include "support.h"

namespace fusel::test {
namespace {

ON_EACH_PATH(Fp8);

Tensor widened(const Fp8Rows& x) { return from_e4m3(x.bytes) * unsqueeze(x.scales, -1); }

TEST_P(Fp8, NumbersRoundToNearestAndTiesToEven) {
  Values codes, given, expected;
  for (int code = 0; code < 127; ++code)
    codes.push_back(code < 8 ? std::ldexp(code, -9) : std::ldexp(8 + code % 8, code / 8 - 10));
  for (std::size_t i = 0; i + 1 < codes.size(); ++i) {
    for (const double sign : {1, -1}) {
      for (const double share : {0.49, 0.5, 0.51, 1.0}) {
        given.push_back(sign * std::lerp(codes[i], codes[i + 1], share));
        expected.push_back(sign * codes[i + (share == 0.5 ? i % 2 : share > 0.5 ? 1 : 0)]);
      }
    }
  }
  const Tensor row = floats(given, {1, std::ssize(given)});
  const Tensor found = widened(quantize_rows({cat({row, row * 4, row * 0})}));
  EXPECT_EQ(values(select(found, 0, 0)), expected);
  EXPECT_EQ(values(select(found, 0, 1) / 4), expected);
  EXPECT_EQ(norm(values(select(found, 0, 2))), 0);
}

TEST_P(Fp8, AProjectionIsThatOfTheRoundedOperands) {
  for (const std::int64_t rows : {1, 7, 300}) {
    const Fp8Rows weight = quantize_rows({normal({80, 528}, 0.05) * normal({80, 1})});
    const Tensor both = normal({1, rows, 1056}, 1, DType::bf16), wide = both.to(DType::f32),
                 bias = normal({80}, 1, DType::bf16),
                 residual = normal({1, rows, 80}, 1, DType::bf16);
    for (const Activation activation :
         {Activation::silu, Activation::gelu_tanh, Activation::relu}) {
      const Units gate{{}, both, activation};
      const Tensor x = widened(quantize_rows(gate)), y = linear(x, widened(weight));
      const Tensor exact =
          activate(narrow(wide, 2, 0, 528), activation) * narrow(wide, 2, 528, 528);
      EXPECT_LT(relative_error(x, values(exact)), 0.04);
      EXPECT_LT(relative_error(project(gate, weight, {}, {}, 1), values(y)), 4e-3);
      EXPECT_LT(
          relative_error(project(gate, weight, bias, residual, 1), values(y + bias + residual)),
          4e-3);
      EXPECT_LT(relative_error(project(gate, weight, {}, residual, 3), values(3 * y + residual)),
                4e-3);
      EXPECT_LT(relative_error(project(gate, weight, bias, {}, 3), values(3 * (y + bias))), 4e-3);
    }
    EXPECT_TRUE(
        throws([&] { project({{}, leaf(both)}, weight, {}, {}, 1); }, {"FP8", "gradients"}));
  }
}

using Fp8Model = InFolder;

TEST_F(Fp8Model, OnlyRunsForward) {
  const nn::Decoder whole(R"({"model_type": "llama", "vocab_size": 23, "hidden_size": 32,
    "num_hidden_layers": 2, "intermediate_size": 48, "num_attention_heads": 2})");
  whole.save(folder);
  const auto model = nn::Decoder::load_fp8(folder, DType::f32);
  const Tensor tokens = randint(0, 23, {2, 9}), found = model->logits(tokens);
  EXPECT_FALSE(found.requires_grad());
  EXPECT_NEAR(relative_error(found, values(whole.logits(tokens))), 0.03, 0.029);
  EXPECT_TRUE(throws([&] { model->save(folder); }, {"FP8", "saved"}));
  EXPECT_TRUE(throws([&] { nn::prune(*model, {{1, 2}}, {.layers = 1}); }, {"FP8", "pruned"}));
}

}  // namespace
}  // namespace fusel::test
