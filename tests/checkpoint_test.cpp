#include "support.h"

namespace fusel::test {
namespace {

struct Checkpoint : testing::Test {
  Tensor layer(const Tensors& in) {
    ++calls;
    return tanh(linear(exp(in[0]), weight)) * in[0];
  }
  Tensor checkpointed(const Tensor& input) {
    return checkpoint([this](const Tensors& in) { return layer(in); }, {input});
  }

  Tensor x = leaf(randn({64, 8}, DType::f64)), weight = leaf(randn({8, 8}, DType::f64));
  int calls = 0;
};

TEST_F(Checkpoint, GivesTheSameBitsAndKeepsOnlyItsInputs) {
  const Tensors expected = grad(sum(layer({layer({x})})), {x, weight});
  const std::size_t before = memory_stats({}).allocated_bytes;
  calls = 0;
  const Tensor y = sum(checkpointed(checkpointed(x)));
  EXPECT_LT(memory_stats({}).allocated_bytes - before, 2 * 64 * 8 * 8);
  int hooks = 0;
  weight.register_post_accumulate_grad_hook([&](const Tensor&) { ++hooks; });
  y.backward();
  EXPECT_EQ(calls, 4);
  EXPECT_EQ(hooks, 1);
  EXPECT_EQ(values(x.grad()), values(expected[0]));
  EXPECT_TRUE(close(weight.grad(), values(expected[1]), 1e-13));
  EXPECT_LE(memory_stats({}).allocated_bytes - before, 64 * 8 * 8 + 2048);
  EXPECT_TRUE(throws([&] { y.backward(); }, {"retain_graph"}));
}

TEST_F(Checkpoint, NestsAndServesGradAndFrozenInputs) {
  const auto nested = [&](const Tensors& in) {
    return checkpoint([this](const Tensors& own) { return tanh(checkpointed(own[0])); }, in);
  };
  EXPECT_TRUE(gradcheck(nested, {leaf(narrow(x, 0, 0, 2))}));
  const Tensor found = grad(sum(checkpointed(x.detach())), {weight})[0];
  EXPECT_EQ(values(found), values(grad(sum(layer({x})), {weight})[0]));
  EXPECT_FALSE(weight.grad().defined());
}

// No op that reads the teacher has a gradient, and so none is on the tape.
TEST_F(Checkpoint, AWriteToTheTeacherOfMapLogitsIsAnError) {
  const auto draw = [](const Shape& shape) { return randn(shape, DType::f64); };
  const Head student{draw({5, 3}), draw({7, 3}).requires_grad_()};
  const Head teacher{draw({5, 4}), draw({7, 4}).requires_grad_(), draw({7})};
  const auto f = [](const Tensor& z, const Tensor& t) { return sum(z * t, -1); };
  for (const Tensor& written : {teacher.hidden, teacher.weight, teacher.bias}) {
    const Tensor loss = map_logits(student, teacher, f);
    written.detach().mul_(2);
    EXPECT_TRUE(throws([&] { loss.backward(); }, {"written in place"}));
  }
}

TEST_F(Checkpoint, WhatChangesBeforeBackwardIsAnError) {
  for (const Tensor& written : {x, weight}) {
    const Tensor y = sum(checkpointed(x));
    written.detach().add_(0.1);
    EXPECT_TRUE(throws([&] { y.backward(); }, {"written in place"}));
  }
  const Tensor mask = zeros({8}, DType::f64);  // No op saves it.
  const Tensor masked = sum(checkpoint([&](const Tensors& in) { return tanh(in[0] + mask); }, {x}));
  mask.fill_(1);
  EXPECT_TRUE(throws([&] { masked.backward(); }, {"written in place"}));
  const Tensor y = sum(checkpoint(
      [&](const Tensors& in) { return calls++ % 2 == 0 ? exp(in[0]) : tanh(in[0]); }, {x}));
  EXPECT_TRUE(throws([&] { y.backward(); }, {"other ops"}));
}

}  // namespace
}  // namespace fusel::test
