// tests/python/test_transformers.py compares whole models with transformers.

#include <fusel/ops/detail/delta_rule.h>

#include "support.h"

namespace fusel::test {
namespace {

ON_EACH_PATH(DeltaRule);

/// One row of these documents.
Timeline timeline_of(const Ids& documents, Device device) {
  Ids positions, starts{0};
  for (const Int length : documents) {
    for (Int i = 0; i < length; ++i) positions.push_back(i);
    starts.push_back(starts.back() + length);
  }
  return {unsqueeze(from_vector(positions), 0).to(device), documents,
          from_vector(starts).to(device)};
}

/// qkv, log α and log β. Some heads forget within a token or two, and some hardly at all.
Tensors draw_inputs(Int rows, Int time, const DeltaHeads& h, DType dtype, Device device) {
  const DType wide = compute_dtype(dtype);
  const Shape gates{rows, time, h.value_heads};
  return {silu(randn({rows, time, h.channels()}, wide, device)).to(dtype),
          -exp(randn(gates, wide, device) + 1 -
               7.0 * arange(h.value_heads, wide, device) / h.value_heads),
          log(sigmoid(2 * randn(gates, wide, device)))};
}

TEST_P(DeltaRule, AKeyRecallsWhatWasLastWrittenUnderIt) {
  // Each row is q, k and v. The second token writes under another key, and the third over the
  // first.
  const Tensor qkv = floats(
      {5, 0, 2, 0, 8, /**/ 1, 0, 0, 3, 6, /**/ 1, 1, 4, 0, 10, /**/ 1, 1, 0, 1, 1}, {1, 4, 5});
  const Tensor y = gated_delta_rule(qkv, log(floats({1, 0.5, 1, 1}, {1, 4, 1})),
                                    log(floats({1, 1, 0.5, 1}, {1, 4, 1})), {1, 2, 1, 1},
                                    timeline_of({3, 1}, device));
  const double root = std::numbers::sqrt2;
  EXPECT_TRUE(close(y, {8 / root, 4 / root, (7 + 6) / 2.0, 1 / 2.0}, 1e-5));
}

TEST_P(DeltaRule, TheConvolutionSeesFourTokensOfItsDocument) {
  const Tensor x = floats({1, 2, 3, 4, 5, /**/ 6, 7}, {1, 7, 1}),
               weight = floats({1000, 100, 10, 1}, {1, 4});
  EXPECT_TRUE(close(short_conv(x, weight, timeline_of({5, 2}, device)),
                    values(silu(floats({1, 12, 123, 1234, 2345, 6, 67}, {7}))), 1e-6));
}

// A thread takes 64 tokens. Documents start at each distance from its slab's edge, and the last
// slab is shorter than the window.
TEST_P(DeltaRule, TheConvolutionIsItsDefinitionAcrossSlabs) {
  const Timeline timeline = timeline_of({61, 65, 65, 65, 65, 1, 64}, device);
  const Int time = timeline.positions.numel(), channels = 19;
  const Tensor upstream = normal({1, time, channels});
  const Tensors in{leaf(normal({1, time, channels})), leaf(normal({channels, 4}))};
  Tensor sums = in[0] * select(in[1], 1, 3);
  for (Int j = 1; j < 4; ++j) {
    const Tensor earlier = index_select(in[0], 1, maximum(arange(time, DType::i64, device) - j, 0));
    sums += where(unsqueeze(timeline.positions, 2) >= j, earlier, 0) * select(in[1], 1, 3 - j);
  }
  const Tensor y = short_conv(in[0], in[1], timeline), defined = silu(sums);
  EXPECT_LT(relative_error(y, values(defined)), 1e-6);
  const Tensors found = grad(y, in, {upstream}), exact = grad(defined, in, {upstream});
  for (const int i : {0, 1}) EXPECT_LT(relative_error(found[i], values(exact[i])), 1e-6) << i;
}

TEST_P(DeltaRule, GradientsAreNumericallyRight) {
  const Timeline timeline = timeline_of({3, 1, 31}, device);
  const DeltaHeads heads{1, 2, 2, 1};
  Tensors in = draw_inputs(1, 35, heads, DType::f64, device);
  for (Tensor& x : in) x = leaf(x);
  const Tensor mix = normal({1, 35, 2, 1}, 1, DType::f64);
  EXPECT_TRUE(gradcheck(
      [&](const Tensors& x) {
        return sum(mix * gated_delta_rule(x[0], x[1], x[2], heads, timeline));
      },
      in));
  EXPECT_TRUE(
      gradcheck([&](const Tensors& x) { return short_conv(x[0], x[1], timeline); },
                {leaf(normal({1, 35, 2}, 1, DType::f64)), leaf(normal({2, 4}, 1, DType::f64))}));
}

// On a GPU bf16 takes the chunked kernels, and f32 the recurrence.
TEST_P(DeltaRule, Bf16FollowsF32) {
  const Int most = device.is_cuda() ? 200 : 40;
  for (const DeltaHeads& h : {DeltaHeads{2, 128, 2, 128}, {2, 128, 6, 128}}) {
    const Timeline packed = timeline_of({most, 1, 64, 65, 2}, device),
                   rows{expand(timeline_of({most}, device).positions, {2, most}).contiguous()};
    for (const Timeline& timeline : {packed, rows}) {
      const Shape shape = timeline.positions.shape();
      const Tensors in = draw_inputs(shape[0], shape[1], h, DType::bf16, device);
      const Tensor upstream = normal({shape[0], shape[1], h.value_heads, 128}, 1, DType::bf16);
      const auto run = [&](DType dtype) {
        const Tensors x{leaf(in[0].to(dtype)), leaf(in[1]), leaf(in[2])};
        const Tensor y = gated_delta_rule(x[0], x[1], x[2], h, timeline);
        y.backward(upstream.to(dtype));
        const auto part = [&](Int first, Int count) {
          return narrow(x[0].grad(), 2, first, count);
        };
        return Tensors{y,           part(0, 256), part(256, 256), part(512, h.values()),
                       x[1].grad(), x[2].grad()};
      };
      const Tensors found = run(DType::bf16), exact = run(DType::f32);
      for (std::size_t i = 0; i < found.size(); ++i)
        EXPECT_LT(relative_error(found[i], values(exact[i])), 1e-2) << i << " of " << shape[0];
    }
  }
}

TEST_P(DeltaRule, APackedDocumentGetsWhatItDoesAlone) {
  const DeltaHeads h{1, 128, 2, 128};
  const Tensors in = draw_inputs(1, 75, h, DType::bf16, device);
  const Tensor weight = normal({h.channels(), 4}, 0.5, DType::bf16),
               upstream = normal({1, 75, 2, 128}, 1, DType::bf16);
  const auto run = [&](Int first, const Ids& documents) {
    const Timeline timeline = timeline_of(documents, device);
    const auto own = [&](const Tensor& x) {
      return narrow(x, 1, first, timeline.positions.numel());
    };
    const Tensors x{leaf(own(in[0])), leaf(own(in[1])), leaf(own(in[2]))};
    const Tensor y = gated_delta_rule(short_conv(x[0], weight, timeline), x[1], x[2], h, timeline);
    y.backward(own(upstream));
    return Tensors{y, x[0].grad(), x[1].grad(), x[2].grad()};
  };
  const Tensors packed = run(0, {5, 67, 3}), alone = run(5, {67});
  for (std::size_t i = 0; i < packed.size(); ++i)
    EXPECT_EQ(values(narrow(packed[i], 1, 5, 67)), values(alone[i])) << i;
}

TEST_P(DeltaRule, DecodingGoesOnFromAPrefill) {
  const DeltaHeads h{1, 128, 2, 128};
  const Ids prompts{70, 2, 0}, places{2, 0, 3};
  constexpr Int time = 75, steps = 5;
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const Tensors in = draw_inputs(3, time, h, dtype, device);
    const Tensor weight = normal({h.channels(), 4}, 0.5, dtype),
                 history = full({4, 4, h.channels()}, not_a_number, dtype, device),
                 states = full({4, 2, 128, 128}, not_a_number, DType::f32, device);
    const auto run = [&](const Timeline& timeline, const auto& pick) {
      const bool keeps = timeline.places.defined();
      return gated_delta_rule(short_conv(pick(in[0]), weight, timeline, keeps ? history : Tensor{}),
                              pick(in[1]), pick(in[2]), h, timeline, keeps ? states : Tensor{});
    };
    const Tensor whole = run(
        {expand(timeline_of({time}, device).positions, {3, time}).contiguous()}, std::identity{});

    Timeline prefill = timeline_of({70, 2}, device);
    prefill.places = unsqueeze(where(arange(72, DType::i64, device) < 70, places[0], places[1]), 0);
    run(prefill, [&](const Tensor& x) {
      return unsqueeze(cat({narrow(select(x, 0, 0), 0, 0, 70), narrow(select(x, 0, 1), 0, 0, 2)}),
                       0);
    });
    for (Int step = 0; step < steps; ++step) {
      const auto pick = [&](const Tensor& x) {
        Tensors each;
        for (Int row = 0; row < 3; ++row)
          each.push_back(narrow(select(x, 0, row), 0, prompts[row] + step, 1));
        return stack(each);
      };
      const Tensor y =
          run({.positions = ids(prompts, {3, 1}) + step, .places = ids(places, {3, 1})}, pick);
      EXPECT_LT(relative_error(y, values(pick(whole))), dtype == DType::f32 ? 1e-5 : 1e-2) << step;
    }
  }
}

}  // namespace
}  // namespace fusel::test
