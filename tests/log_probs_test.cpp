#include "loss_support.h"

namespace fusel::test {
namespace {

ON_EACH_PATH(LogProbsCase);

TEST_P(LogProbsCase, GivesKnownValues) {
  const Tensor z = log(floats({1, 2, 5, 4, 4, 0, 9, 9, 9}, {3, 3}));
  for (const Method method : {Method::fused, Method::dense}) {
    const LogProbs found =
        log_probs(z, ids({2, -1, 0, 2, 77, 77}, {3, 2}),
                  {.entropy = true, .weights = floats({1, 2, 0}, {3}), .method = method});
    EXPECT_TRUE(close(found.values, {std::log(0.625), 0, 2 * std::log(0.5), -inf, 0, 0}, 1e-6));
    EXPECT_TRUE(close(found.entropy, {0.9002561, 2 * std::numbers::ln2, 0}, 1e-6));
    EXPECT_EQ(values(found.argmax), (Values{2, 0, -1}));
  }
}

TEST_P(LogProbsCase, PassesGradcheck) {
  const Tensor asked = ids({3, 3, -1, 0, 6, 1, 2, 5, 5}, {3, 3});
  const auto both = [&](const Student& student, Method method) {
    const LogProbs found = log_probs(
        student, asked, {.temperature = 0.7, .entropy = true, .chunk_rows = 2, .method = method});
    return cat({found.values, unsqueeze(found.entropy, 1)}, 1);
  };
  const auto input = [&](const Shape& shape) { return leaf(normal(shape, 1, DType::f64)); };
  for (const Method method : {Method::fused, Method::dense}) {
    EXPECT_TRUE(gradcheck([&](const Tensors& x) { return both(x[0], method); }, {input({3, 7})}));
    EXPECT_TRUE(
        gradcheck([&](const Tensors& x) { return both(Head{x[0], x[1], x[2], 0.5, 3}, method); },
                  {input({3, 4}), input({7, 4}), input({7})}));
  }
  const auto entropy_alone = [&](const Tensors& x) {
    return log_probs(x[0], asked, {.entropy = true}).entropy;
  };
  EXPECT_TRUE(gradcheck(entropy_alone, {input({3, 7})}));
}

TEST_P(LogProbsCase, StaysExactForAConfidentStudentWithLargeLogits) {
  const std::int64_t rows = 40, vocab = 50257;
  const Tensor best = labels_for({rows, 1}, vocab);
  const LogProbsCall call{leaf(scatter(normal({rows, vocab}) + 300, 1, best, 325)),
                          best,
                          {.entropy = true},
                          {normal({rows, 1}), normal({rows})}};
  EXPECT_TRUE(within(measure(call, Scale::real), promised(DType::f32)));
}

TEST_P(LogProbsCase, ANanSpoilsItsOwnRowAlone) {
  for (const Method method : {Method::fused, Method::dense}) {
    const Tensor z = floats({0, 0, not_a_number, 1, inf, 1, -inf, -inf}, {4, 2});
    const LogProbs found = log_probs(z, ids({1, 1, 0, 1}, {4, 1}), {.method = method});
    EXPECT_TRUE(
        close(found.values, {-std::numbers::ln2, not_a_number, not_a_number, not_a_number}, 1e-6));
  }
}

TEST_P(LogProbsCase, HoldsOneChunkOfAHeadsLogits) {
  const std::int64_t rows = 1024, vocab = 8192;
  const Head head{leaf(normal({rows, 16})), leaf(normal({vocab, 16}))};
  const Tensor asked = labels_for({rows, 4}, vocab);
  const auto step = [&] { sum(log_probs(head, asked, {.chunk_rows = 32}).values).backward(); };
  step();
  EXPECT_LT(peak_of(step), rows * vocab * sizeof(float) / 8);
}

TEST_P(LogProbsCase, RefusesBadInput) {
  const Tensor z = normal({2, 5});
  for (const Method method : {Method::fused, Method::dense}) {
    const auto refused = [&](const Tensor& asked, const std::vector<std::string>& parts) {
      return throws([&] { log_probs(z, asked, {.vocab_size = 4, .method = method}); }, parts);
    };
    EXPECT_TRUE(refused(ids({0, 4}, {2, 1}), {"log_probs: ids has 4", "[0, 4)"}));
    EXPECT_TRUE(refused(ids({-100, 1}, {2, 1}), {"ids has -100"}));
    EXPECT_TRUE(refused(ids({0, 1}), {"ids has shape [2]"}));
    EXPECT_TRUE(refused(z, {"ids", "f32"}));
    EXPECT_TRUE(refused(labels_for({2, 1025}, 4), {"K = 1025"}));
  }
}

TEST_P(LogProbsCase, EveryWayToAHeadsLogitsKeepsAMaskedColumnUnderASoftcap) {
  const Head head{zeros({1, 2}, DType::f32, device), zeros({3, 2}, DType::f32, device),
                  leaf(floats({0, 0, -inf}, {3})), 1, 2};
  const Tensor label = ids({0});
  const auto of_rows = [&](const Tensor& z, std::int64_t) {
    return cross_entropy(z, label, {.reduction = Reduction::none}).value;
  };
  EXPECT_EQ(values(logits(head)), (Values{0, 0, -inf}));
  EXPECT_TRUE(close(top_k(head, 1).logprobs, {-std::numbers::ln2}, 1e-6));
  for (const Tensor& loss :
       {cross_entropy(head, label).value, cross_entropy(logits(head), label).value,
        cross_entropy(head, label, {.method = Method::dense}).value,
        sum(map_logits(head, of_rows, 1)), -sum(log_probs(head, unsqueeze(label, 1)).values)}) {
    EXPECT_TRUE(close(loss, {std::numbers::ln2}, 1e-6));
    EXPECT_TRUE(close(grad(loss, {head.bias})[0], {-0.5, 0.5, 0}, 1e-6));
  }
}

TEST_P(LogProbsCase, LogitsOfA16BitHeadAreScaledAndCappedInF32) {
  const auto drawn = [&](const Shape& shape) { return normal(shape, 1, DType::bf16); };
  const Head head{drawn({2, 3, 8}), drawn({50, 8}), drawn({50}), 0.7, 3};
  const auto wide = [](const Tensor& x) { return x.to(DType::f64); };
  const Tensor exact = linear(wide(head.hidden), wide(head.weight), wide(head.bias));
  EXPECT_EQ(logits(head).shape(), (Shape{2, 3, 50}));
  EXPECT_LT(relative_error(logits(head), values(3 * tanh(0.7 * exact / 3))), 1e-6);
  EXPECT_TRUE(
      throws([&] { logits({head.hidden, head.weight, {}, 1, -1}); }, {"logits", "softcap"}));
}

TEST_P(LogProbsCase, ATopKServesOnlyItsOwnTemperature) {
  const Tensor z = normal({4, 100}, 3);
  for (const Method method : {Method::fused, Method::dense}) {
    const auto loss = [&](const TopK& top, double temperature) {
      return distill(z, top, {.temperature = temperature, .method = method}).value.item<double>();
    };
    TopK warm = top_k(z, 32, {.temperature = 0.7});
    EXPECT_NEAR(loss(warm, 0.7), 0, 1e-6);
    EXPECT_TRUE(throws([&] { loss(top_k(z, 32), 2); }, {"temperature 1,", "the loss has 2"}));
    EXPECT_TRUE(throws([&] { loss(warm, 1); }, {"temperature 0.7,", "the loss has 1"}));
    warm.temperature = 0.7F;
    EXPECT_NEAR(loss(warm, 0.7), 0, 1e-6);
    EXPECT_NEAR(loss({warm.ids, warm.logprobs, warm.tail, warm.tail_logprob}, 0.7), 0, 1e-6);
  }
}

TEST_P(LogProbsCase, TopKOfLogitsIsThatOfTheirHeadAndLeavesThemWhole) {
  const Head head{normal({2, 3, 8}), normal({50, 8})};
  const Tensor z = linear(head.hidden, head.weight);
  const Values before = values(z);
  const TopKOptions options{.temperature = 2, .vocab_size = 40, .chunk_rows = 4};
  const TopK own = top_k(z, 5, options), theirs = top_k(head, 5, options);
  EXPECT_EQ(values(own.ids), values(theirs.ids));
  EXPECT_TRUE(close(own.logprobs, values(theirs.logprobs), 1e-5));
  EXPECT_TRUE(close(own.tail_logprob, values(theirs.tail_logprob), 1e-5, 1e-6));
  EXPECT_EQ(values(z), before);
}

}  // namespace
}  // namespace fusel::test
