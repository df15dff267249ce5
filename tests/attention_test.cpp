#include <fusel/ops/detail/attention.h>

#include "support.h"

#include <fmt/core.h>

namespace fusel::test {
namespace {

using Int = std::int64_t;

ON_EACH_PATH(Attention);

// Longer than one block of positions, against the same thing in plain ops.
TEST_P(Attention, MatchesItsDefinitionAcrossBlocks) {
  const std::int64_t time = 300;
  const Tensor at = arange(time, DType::i64, device), hidden = unsqueeze(at, 1) < at;
  for (const DType dtype : {DType::f64, DType::f32, DType::bf16}) {
    const Tensors own{leaf(normal({2, time, 4, 8}, 1, dtype)),
                      leaf(normal({2, time, 2, 8}, 1, dtype)),
                      leaf(normal({2, time, 2, 8}, 1, dtype))};
    Tensors exact, heads;
    for (const Tensor& x : own) {
      exact.push_back(leaf(x.to(DType::f64)));
      heads.push_back(permute(view(exact.back(), {2, time, 2, -1, 8}), {0, 2, 3, 1, 4}));
    }
    const Tensor scores =
        where(hidden, -inf, matmul(heads[0], transpose(heads[1], -1, -2)) / std::sqrt(8));
    const Tensor expected =
        flatten(permute(matmul(softmax(scores, -1), heads[2]), {0, 3, 1, 2, 4}), 2, 3);
    const Tensor y = causal_attention(own[0], own[1], own[2]),
                 upstream = normal(y.shape(), 1, dtype);
    y.backward(upstream);
    expected.backward(upstream);
    const double limit = dtype == DType::f64 ? 1e-13 : dtype == DType::f32 ? 1e-6 : 5e-3;
    EXPECT_LT(relative_error(y, values(expected)), limit);
    for (int i = 0; i < 3; ++i)
      EXPECT_LT(relative_error(own[i].grad(), values(exact[i].grad())), limit) << i;
  }
}

struct Case {
  Int time, heads, kv_heads, head_dim;
  AttentionMask mask{};
};

// The case table ties the general path to the definition, and this ties cuDNN to the general path.
TEST_P(Attention, FlashMatchesTheGeneralPath) {
  if (GetParam() != Where::cuda || !FUSEL_CUDNN) GTEST_SKIP() << "it needs a GPU and cuDNN";
  const std::vector<Case> cases{{256, 4, 4, 64},
                                {2176, 6, 2, 64},
                                {301, 4, 1, 128},
                                {512, 4, 2, 64, {.window = 100}},
                                {512, 6, 2, 64, {.documents = {1, 200, 311, 129, 383}}},
                                {300, 4, 2, 128, {.window = 70, .documents = {300, 7, 293}}}};
  for (int number = 0; const auto& [time, heads, kv_heads, head_dim, mask] : cases) {
    SCOPED_TRACE(fmt::format("case {}", number));
    const DType dtype = number++ == 3 ? DType::f16 : DType::bf16;
    const Tensor qkv = leaf(normal({2, time, heads + 2 * kv_heads, head_dim}, 1, dtype));
    const Tensor wide = leaf(qkv.to(DType::f32)),
                 expected = packed_attention(wide, kv_heads, {}, mask);
    const Tensor upstream = normal(expected.shape(), 1, dtype);
    expected.backward(upstream);
    const auto parts = [&, heads = heads, kv_heads = kv_heads](const Tensor& x) {
      return Tensors{narrow(x, 2, 0, heads), narrow(x, 2, heads, kv_heads),
                     narrow(x, 2, heads + kv_heads, kv_heads)};
    };
    const Tensors apart = parts(qkv);
    for (const Tensor& y : {packed_attention(qkv, kv_heads, {}, mask),
                            causal_attention(apart[0], apart[1], apart[2], {}, mask)}) {
      EXPECT_NE(to_string(Tape(y)).find("flash_attention"), std::string::npos);
      EXPECT_LT(relative_error(y, values(expected)), 5e-3);
      const Tensors found = parts(grad(y, {qkv}, {.grad_output = upstream})[0]);
      for (int i = 0; i < 3; ++i)
        EXPECT_LT(relative_error(found[i], values(parts(wide.grad())[i])), 5e-3) << i;
    }
    const NoGrad no_grad;
    EXPECT_LT(relative_error(packed_attention(qkv, kv_heads, {}, mask), values(expected)), 5e-3);
  }
}

// Some versions of cuDNN get these wrong, and must then be passed over.
TEST_P(Attention, WideHeadsOfPackedDocumentsHaveRightGradients) {
  const AttentionMask mask{.documents = {1, 200, 311, 129, 383}};
  const Tensor qkv = leaf(normal({2, 512, 4, 256}, 1, DType::bf16)),
               wide = leaf(qkv.to(DType::f32));
  const Tensor upstream = normal({2, 512, 2, 256}, 1, DType::bf16);
  for (const Tensor& x : {qkv, wide}) packed_attention(x, 1, {}, mask).backward(upstream);
  EXPECT_LT(relative_error(qkv.grad(), values(wide.grad())), 5e-3);
}

TEST_P(Attention, DeterministicBackwardGivesTheSameBits) {
  const Int time = device.is_cuda() ? 2048 : 64;
  set_deterministic(true);
  for (const AttentionMask& mask : {AttentionMask{}, AttentionMask{.documents = {time - 9, 9}}}) {
    const Tensor qkv = leaf(normal({1, time, 8, 64}, 1, DType::bf16));
    const Tensor upstream = normal({1, time, 4, 64}, 1, DType::bf16);
    const auto gradient = [&] {
      return values(grad(packed_attention(qkv, 2, {}, mask), {qkv}, {.grad_output = upstream})[0]);
    };
    const Values first = gradient();
    for (int i = 0; i < 3; ++i) EXPECT_TRUE(gradient() == first);
  }
  set_deterministic(false);
}

// The blocks lie in any order, and the rest of the cache is NaN.
TEST_P(Attention, DecodingIsTheLastRowOfCausalAttention) {
  for (const Case& c :
       {Case{700, 4, 2, 128}, Case{90, 9, 3, 64, {.window = 21}}, Case{40, 20, 2, 40},
        Case{70, 4, 1, 256, {.window = 1}}, Case{70, 4, 1, 256}}) {
    const Ids lengths{c.time, 1, 16, 17, 33};
    const Int width = c.time / cache_block + 1, blocks = 5 * width;
    const Tensor keys = full({blocks, c.kv_heads, cache_block, c.head_dim}, not_a_number,
                             DType::bf16, device),
                 cached_values = keys.clone(),
                 table = view(topk(normal({blocks}), blocks).indices, {5, width}),
                 slots = flatten(
                     unsqueeze(table, 2) * cache_block + arange(cache_block, DType::i64, device),
                     1);
    Tensors last, expected;
    for (Int row = 0; const Int length : lengths) {
      const Tensor qkv =
          normal({1, length, c.heads + 2 * c.kv_heads, c.head_dim}, 1.5, DType::bf16);
      append_to_cache(keys, cached_values, split_heads(qkv, c.kv_heads), select(slots, 0, row++));
      last.push_back(narrow(qkv, 1, -1, 1));
      expected.push_back(
          narrow(packed_attention(qkv.to(DType::f32), c.kv_heads, {}, c.mask), 1, -1, 1));
    }
    const Tensor y = decode_attention(split_heads(cat(last), c.kv_heads).q, keys, cached_values,
                                      table, ids(lengths) - 1, {}, c.mask.window);
    for (int row = 0; row < 5; ++row)
      EXPECT_LT(relative_error(select(y, 0, row), values(expected[row])), 3e-3)
          << c.head_dim << " " << row;
  }
}

TEST_P(Attention, BadMasksAreNamed) {
  const Tensor qkv = normal({2, 5, 3, 2});
  const auto refused = [&](const AttentionMask& mask, const std::string& cause) {
    return throws([&] { packed_attention(qkv, 1, {}, mask); }, {"packed_attention", cause});
  };
  EXPECT_TRUE(refused({.window = 0}, "window"));
  EXPECT_TRUE(refused({.documents = {3, 3, 4}}, "room for 2"));
  EXPECT_TRUE(refused({.documents = {5, 4}}, "have 9 tokens"));
  EXPECT_TRUE(refused({.documents = {5, 5, 1}}, "room for 0"));
  EXPECT_TRUE(throws([&] { packed_attention(qkv, 2); }, {"2 key heads"}));
}

}  // namespace
}  // namespace fusel::test
