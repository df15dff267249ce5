// tests/python/test_transformers.py compares whole models with transformers.

#include <fusel/ops/detail/projection.h>

#include "support.h"

namespace fusel::test {
namespace {

ON_EACH_PATH(Experts);

TEST_P(Experts, EachTokenGetsItsOwnExpertsSum) {
  constexpr Int experts = 5, active = 2, width = 272, neurons = 144;
  // One expert gets no token, and with many tokens another gets several blocks of them.
  for (const Int tokens : {1, device.is_cuda() ? 700 : 30}) {
    const Tensor chosen =
                     topk(normal({tokens, experts}) + floats({0, -inf, 2, 0, 0}, {experts}), active)
                         .indices,
                 shares = normal({tokens, active});
    for (const auto& [dtype, fp8, bound] : {std::tuple{DType::f32, false, 1e-5},
                                            {DType::bf16, false, 6e-3},
                                            {DType::f32, true, 5e-3},
                                            {DType::bf16, true, 2e-2}}) {
      const Tensor x = normal({tokens, width}, 1, dtype),
                   addend = normal({tokens, width}, 0.1, dtype),
                   up = normal({experts * 2 * neurons, width}, 0.1, dtype),
                   down = normal({experts * width, neurons}, 0.1, dtype);
      const auto stored = [fp8 = fp8](const Tensor& all) {
        const Fp8Rows rows = fp8 ? quantize_rows({all}) : Fp8Rows{all, {}};
        return StackedWeights{rows.bytes, rows.scales};
      };
      const auto apply = [fp8 = fp8](const Tensor& in, const Tensor& all, Int expert) {
        const Tensor weight = select(view(all, {experts, -1, all.size(1)}), 0, expert);
        return fp8 ? project({in}, quantize_rows({weight}), {}, {}, 1) : linear(in, weight);
      };
      Tensor expected = addend.to(DType::f32);
      for (Int e = 0; e < experts; ++e)
        expected = expected + sum(where(chosen == e, shares, 0), 1, true) *
                                  apply(swiglu(apply(x, up, e)), down, e);
      const Tensor found = add_experts(addend, x, chosen, shares, stored(up), stored(down));
      EXPECT_LT(relative_error(found, values(expected)), bound)
          << tokens << ", " << to_string(dtype) << ", " << fp8;
    }
  }
}

TEST_P(Experts, AMixtureOnlyRunsForward) {
  const nn::Decoder model(R"({"model_type": "qwen3_moe", "vocab_size": 23, "hidden_size": 32,
    "num_hidden_layers": 2, "num_attention_heads": 4, "num_experts": 4, "num_experts_per_tok": 2,
    "moe_intermediate_size": 16})",
                          DType::f32, device);
  const Tensor tokens = labels_for({2, 9}, 23);
  EXPECT_FALSE(model.logits(tokens).requires_grad());
  EXPECT_TRUE(
      throws([&] { nn::prune(model, {{1, 2}}, {.layers = 1}); }, {"mixture", "only teach"}));
  for (const Tensor& parameter : model.parameters()) parameter.requires_grad_();
  EXPECT_TRUE(throws([&] { model.logits(tokens); }, {"mixture", "gradients"}));
}

}  // namespace
}  // namespace fusel::test
