#include "support.h"

#include <thread>

namespace fusel::test {
namespace {

/// A user's op, which returns x and lets `backward` watch or spoil the pass.
Tensor probe(const Tensor& x, std::function<Grads(const Backward&)> backward) {
  return record("probe", x, {.inputs = {x}}, std::move(backward));
}

Tensor square(const Tensor& x, double slope) {
  return record(
      "square", x.detach() * x.detach(), {.inputs = {x}, .saved = {x}},
      [slope](const Backward& pass) { return Grads{slope * pass.saved(0) * pass.grad()}; });
}

std::size_t allocated() { return memory_stats(Device::cpu()).allocated_bytes; }

TEST(Autograd, LeavesAccumulateOverPathsAndPasses) {
  const Tensor x = leaf(full({}, 3)), y = x * x;
  (y * y + y).backward();
  EXPECT_EQ(x.grad().item<double>(), 114);
  (2 * x).backward();
  x.backward();
  EXPECT_EQ(x.grad().item<double>(), 117);
  testing::internal::CaptureStderr();
  EXPECT_FALSE(y.grad().defined());
  EXPECT_NE(testing::internal::GetCapturedStderr().find("no leaf"), std::string::npos);
}

TEST(Autograd, ReplaysEachOpOnceInReverse) {
  std::string order;
  const auto mark = [&](const Tensor& x, char name) {
    return probe(x, [&order, name](const Backward& pass) {
      order += name;
      return Grads{pass.grad()};
    });
  };
  const Tensor a = mark(leaf(ones({})), 'a'), b = mark(a, 'b'), c = mark(a, 'c'), d = mark(b, 'd');
  (c + d).backward();
  EXPECT_EQ(order, "dcba");
}

TEST(Autograd, AdoptsAGradientOnlyIfNobodyElseHoldsIt) {
  const Tensor x = leaf(ones({4})), y = leaf(ones({4})), upstream = ones({4});
  void* made = nullptr;
  probe(x, [&](const Backward& pass) {
    const Tensor fresh = pass.grad() * 2;
    made = fresh.data_ptr();
    return Grads{fresh};
  }).backward(upstream);
  EXPECT_EQ(x.grad().data_ptr(), made);

  x.set_grad({});
  (x + y).backward(upstream);
  x.grad().mul_(5);
  EXPECT_EQ(values(y.grad()), Values(4, 1));
  EXPECT_EQ(values(upstream), Values(4, 1));
}

TEST(Autograd, SlicesAddIntoAGradientOnlyIfNobodyElseHoldsIt) {
  for (const bool of_leaf : {true, false}) {
    const Tensor x = leaf(zeros({4})), upstream = ones({4}), y = of_leaf ? x : x.clone();
    // Backward meets y first, whose gradient is then the caller's own tensor.
    const Tensor parts = cat({narrow(y, 0, 1, 2), 10 * slice(y, 0, 0, 4, 2)});
    (parts + y).backward(upstream);
    EXPECT_EQ(values(x.grad()), (Values{11, 2, 12, 1}));
    EXPECT_EQ(values(upstream), Values(4, 1));
  }
}

TEST(Autograd, DroppingALossFreesItsHistory) {
  const Tensor x = leaf(ones({1000}));
  const std::size_t before = allocated();
  Tensor loss = sum(exp(tanh(x)));  // both save their own output
  EXPECT_EQ(allocated(), before + 2 * 4096UL + 512);
  loss = {};
  EXPECT_EQ(allocated(), before);
}

TEST(Autograd, FreesSavedTensorsAsEachOpFinishes) {
  const Tensor x = leaf(ones({1000}));
  const std::size_t before = allocated();
  std::size_t at_the_end = 0;
  Tensor y = probe(x, [&](const Backward&) {
    at_the_end = allocated() - before;
    return Grads{Tensor{}};
  });
  for (int i = 0; i < 10; ++i) y = tanh(y);
  y = sum(y);
  y.backward({.retain_graph = true});
  EXPECT_GT(at_the_end, 10 * 4096);
  y.backward();
  EXPECT_LT(at_the_end, 2 * 4096);
  EXPECT_TRUE(throws([&] { y.backward(); }, {"tanh", "retain_graph"}));
}

TEST(Autograd, TellsAnOpWhatItNeedsToKnow) {
  const Tensor x = leaf(ones({}));
  std::vector<bool> seen;
  const Tensor y = record("op", x, {.inputs = {ones({}), x, {}}}, [&](const Backward& pass) {
    seen = {pass.needs_grad(0), pass.needs_grad(1), pass.needs_grad(2), pass.retained(),
            is_grad_enabled()};
    return Grads(3);
  });
  y.backward({.retain_graph = true});
  EXPECT_EQ(seen, (std::vector{false, true, false, true, false}));
  y.backward();
  EXPECT_EQ(seen, (std::vector{false, true, false, false, false}));
}

TEST(Autograd, WriteToASavedValueIsAnErrorThatChangesNothing) {
  const Tensor x = leaf(ones({2})), w = leaf(ones({2})), c = ones({2});
  const Tensor loss = sum(x * c) + sum(w);
  select(c, 0, 1).fill_(5);
  EXPECT_TRUE(throws([&] { loss.backward(); }, {"mul", "in place"}));
  EXPECT_FALSE(w.grad().defined());
  EXPECT_TRUE(throws([&] { x.add_(1); }, {"add_", "NoGrad"}));
  EXPECT_TRUE(throws([&] { c.copy_(x); }, {"copy_", "NoGrad"}));
}

TEST(Autograd, ChainOfAMillionOps) {
  const Tensor x = leaf(ones({}));
  Tensor y = x;
  for (int i = 0; i < 1'000'000; ++i)
    y = probe(y, [](const Backward& pass) { return Grads{pass.grad()}; });
  y.backward();
  y = {};
  EXPECT_EQ(x.grad().item<double>(), 1);
}

TEST(Autograd, NoGradIsAScopeOfOneThread) {
  const Tensor x = leaf(ones({}));
  {
    const NoGrad outer;
    {
      const NoGrad inner;
    }
    EXPECT_FALSE((x * 2).requires_grad());
    EXPECT_TRUE(throws([&] { (x * 2).backward(); }, {"no history"}));
    std::thread([&] { EXPECT_TRUE((x * 2).requires_grad()); }).join();
  }
  EXPECT_TRUE((x * 2).requires_grad());
}

TEST(Autograd, FrozenInputCostsNothing) {
  const Tensor x = leaf(ones({1, 512})), frozen = ones({512, 512}),
               loss = sum(linear(tanh(x), frozen));
  const std::size_t before = allocated();
  reset_peak_memory(Device::cpu());
  loss.backward();
  EXPECT_LT(memory_stats(Device::cpu()).peak_allocated_bytes - before, 16 << 10);
  EXPECT_FALSE(frozen.grad().defined());
}

TEST(Autograd, TapePrintsOpsAndSavedBytes) {
  const Tensor y = exp(leaf(ones({512})));
  EXPECT_EQ(to_string(Tape(y * y + 1)),
            "tape of 3 ops, 2.0 KiB saved\n"
            "  exp                2.0 KiB\n"
            "  mul                    0 B\n"
            "  add                    0 B");
}

TEST(Autograd, MisuseIsNamed) {
  const Tensor x = leaf(ones({2}));
  EXPECT_TRUE(throws([&] { x.backward(); }, {"[2]", "upstream"}));
  EXPECT_TRUE(throws([&] { x.backward(ones({3})); }, {"[3]", "[2]"}));
  EXPECT_TRUE(throws([&] { arange(2).requires_grad_(); }, {"floating", "i64"}));
  EXPECT_TRUE(throws([&] { probe(x, [](auto&) { return Grads{}; }).backward(x); },
                     {"probe", "0 gradients"}));
  EXPECT_TRUE(throws([&] { probe(x, [](auto&) { return Grads{ones({5})}; }).backward(x); },
                     {"probe", "[5]"}));
  EXPECT_TRUE(is_grad_enabled());
}

TEST(Autograd, GradTouchesNoLeafAndSkipsWhatItDoesNotNeed) {
  const Tensor x = leaf(full({}, 3)), w = leaf(full({}, 5)), y = x * x;
  const Tensor other =
      probe(w, [](const Backward&) -> Grads { throw Error("this must be skipped"); });
  const Tensor out = record("both", y.detach() * w.detach(), {.inputs = {y, other}},
                            [](const Backward& pass) {
                              EXPECT_FALSE(pass.needs_grad(1));
                              return Grads{5 * pass.grad(), {}};
                            }) +
                     y;
  const Tensors grads = grad(out, {x, y, out}, {.grad_output = full({}, 2), .retain_graph = true});
  EXPECT_EQ(values(stack(grads)), (Values{72, 12, 2}));
  EXPECT_FALSE(x.grad().defined() || w.grad().defined());
  EXPECT_TRUE(
      throws([&] { grad(y, {w}, {.retain_graph = true}); }, {"grad", "input 0", "allow_unused"}));
  EXPECT_FALSE(grad(y, {w}, {.allow_unused = true})[0].defined());
  EXPECT_TRUE(throws([&] { grad(y, {x, ones({})}); }, {"input 1 does not require"}));
}

TEST(Autograd, OpWithSeveralOutputsRunsOnce) {
  const Tensor x = leaf(full({}, 3));
  int runs = 0;
  const auto outputs = [&] {
    return record(
        "three", {2 * x.detach(), 3 * x.detach(), arange(1)}, {.inputs = {x}},
        [&](const Backward& pass) {
          ++runs;
          return Grads{(pass.grad(0).defined() ? 2 * pass.grad(0) : zeros({})) + 3 * pass.grad(1)};
        });
  };
  const Tensors y = outputs();
  EXPECT_FALSE(y[2].requires_grad());
  (y[0] * y[1] + y[1]).backward();
  EXPECT_EQ(x.grad().item<double>(), 39);
  EXPECT_EQ(runs, 1);
  EXPECT_EQ(grad(outputs()[1], {x})[0].item<double>(), 3);
}

TEST(Autograd, HookRunsOnceALeafsGradientIsComplete) {
  const Tensor early = leaf(full({}, 2)), late = leaf(full({}, 3));
  Values seen;
  const auto remove = late.register_post_accumulate_grad_hook([&](const Tensor& own) {
    seen.push_back(own.grad().item<double>());
    EXPECT_FALSE(early.grad().defined()) << "the earlier ops should have yet to run";
  });
  const auto loss = [&] { return (early * 5) * late * late; };
  grad(loss(), {late});
  loss().backward();
  EXPECT_EQ(seen, Values{60});
  remove();
  loss().backward();
  EXPECT_EQ(seen.size(), 1);
  EXPECT_TRUE(throws([&] { loss().register_post_accumulate_grad_hook({}); }, {"leaf"}));
}

ON_EACH_DEVICE(Threads);

TEST_P(Threads, BackwardOnOneLeafGivesTheWholeSum) {
  const Tensor x = leaf(ones({5000}, DType::f32, device));
  synchronize(device);
  std::vector<std::jthread> threads(8);
  for (bool own_stream = false; std::jthread & thread : threads) {
    thread = std::jthread([&, own = own_stream = !own_stream] {
      const StreamGuard guard(own ? Stream(device) : current_stream(device));
      for (int i = 0; i < 200; ++i) sum(x * 2).backward();
    });
  }
  threads.clear();
  synchronize(device);
  EXPECT_EQ(values(x.grad()), Values(5000, 3200));
}

TEST(Gradcheck, FunctionThatIgnoresTheCopiesIsAnError) {
  nn::Linear layer(2, 2);
  layer.to(DType::f64);
  const Tensor x = leaf(ones({2}, DType::f64));
  const GradcheckOptions quiet{.raise_exception = false};
  EXPECT_TRUE(throws(
      [&] { gradcheck([&](auto&) { return square(layer(x), 3); }, layer.parameters(), quiet); },
      {"gradcheck", "uses input 0 itself"}));
  EXPECT_TRUE(throws([&] { gradcheck([&](auto& in) { return layer(in[0]); }, {x, layer.bias}); },
                     {"uses input 1 itself"}));
  EXPECT_TRUE(throws([&] { gradcheck([&](auto&) { return x.detach(); }, {x}); },
                     {"depends on no given input"}));
  EXPECT_TRUE(gradcheck([&](auto& in) { return layer(in[0]); }, {x}));
  EXPECT_FALSE(layer.weight.grad().defined());
}

TEST(Gradcheck, PassesARightOpAndReportsAWrongOne) {
  const Tensors inputs{ones({}), leaf(from_vector(std::vector{0.F, 0.F, 1.5F, 0.F}, {2, 2}))};
  EXPECT_TRUE(gradcheck([](const Tensors& x) { return square(x[1], 2); }, inputs));
  const auto wrong = [](const Tensors& x) { return sum(square(x[1], 3)); };
  EXPECT_TRUE(throws([&] { gradcheck(wrong, inputs); },
                     {"input 1", "element [1, 0]", "analytic 4.5", "numeric 3"}));
  EXPECT_FALSE(gradcheck(wrong, inputs, {.raise_exception = false}));
  EXPECT_FALSE(gradcheck([](const Tensors& x) { return x[1].detach(); }, inputs,
                         {.raise_exception = false}));
  EXPECT_FALSE(inputs[1].grad().defined());
  EXPECT_TRUE(throws([&] { gradcheck(wrong, {ones({})}); }, {"requires_grad_"}));
}

}  // namespace
}  // namespace fusel::test
