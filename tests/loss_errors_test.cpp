#include <fusel/tensor/backend/fault.h>

#include "loss_support.h"

#include <thread>

namespace fusel::test {
namespace {

ON_EACH_PATH(LossError);

TEST_P(LossError, NamesTheArgumentAndTheNextCallWorks) {
  const Tensor z = leaf(normal({2, 5})), t = normal({2, 5}), y = ids({1, 4});
  const Head head{leaf(normal({2, 3})), leaf(normal({5, 3}))};
  const TopK top = top_k_of(t, 2);
  const auto wide = [&](const Shape& shape, DType dtype = DType::f32) {
    return expand(zeros({1, 1}, dtype, device), shape);
  };
  const std::vector<std::pair<Call, std::vector<std::string>>> cases{
      {{Tensor{}, t}, {"distill", "student's logits", "undefined"}},
      {{y, t}, {"student's logits", "floating", "i64"}},
      {{sum(z), t}, {"student's logits", "[]"}},
      {{z, normal({3, 5})}, {"teacher", "[3, 5]", "[2]"}},
      {{z, Probs{normal({2, 6})}}, {"5", "6", "vocab_size"}},
      {{z, t, {.vocab_size = 6}}, {"vocab_size is 6"}},
      {{z, t, {.vocab_size = 0}}, {"vocab_size is 0"}},
      {{normal({2, 0}), normal({2, 0})}, {"vocabulary has 0"}},
      {{Head{head.hidden, normal({5, 4})}, t}, {"hidden", "[2, 3]", "[5, 4]"}},
      {{Head{head.hidden, head.weight.to(DType::bf16)}, t}, {"hidden", "f32", "weight", "bf16"}},
      {{Head{head.hidden}, t}, {"weight", "undefined"}},
      {{z, Head{head.hidden, head.weight, normal({4})}}, {"teacher's bias", "[4]", "[5]"}},
      {{Head{head.hidden, head.weight, {}, inf}, t}, {"scale", "inf"}},
      {{Head{head.hidden, head.weight, {}, 1, -2}, t}, {"softcap", "-2"}},
      {{z, {}, {}}, {"cross_entropy", "labels", "undefined"}},
      {{z, {}, {.labels = ids({1})}}, {"labels", "[1]", "[2]"}},
      {{z, {}, {.labels = floats({1, 2}, {2})}}, {"labels", "f32"}},
      {{z, {}, {.labels = ids({1, 5})}}, {"cross_entropy", "labels has 5", "[0, 5)"}},
      {{z, {}, {.labels = ids({1, 8})}}, {"labels has 8", "[0, 5)"}},
      {{head, {}, {.labels = ids({-7, 1})}}, {"labels", "-7"}},
      {{z, {}, {.labels = ids({1, 1LL << 40})}}, {"labels", "1099511627776"}},
      {{z, {}, {.labels = y, .vocab_size = 4}}, {"labels has 4", "[0, 4)"}},
      {{z, {}, {.temperature = 2, .labels = y}}, {"temperature", "distill"}},
      {{z, {}, {.divergence = Divergence::jsd, .labels = y}}, {"divergence", "jsd"}},
      {{z, {}, {.labels = y, .hard_weight = 1}}, {"hard_weight"}},
      {{z, TopK{ids({0, 1, 5, 2}, {2, 2}), top.logprobs}}, {"distill", "ids has 5"}},
      {{head, TopK{ids({0, -2, 1, 2}, {2, 2}), top.logprobs}}, {"ids", "-2"}},
      {{z, TopK{top.ids, normal({2, 3})}}, {"ids", "[2, 2]", "[2, 3]"}},
      {{z, TopK{top.logprobs, top.logprobs}}, {"ids", "f32"}},
      {{z, TopK{top.ids, top.logprobs, Tail::bucket, normal({3})}}, {"tail_logprob", "[3]"}},
      {{z, TopK{wide({2, 1025}, DType::i64), wide({2, 1025})}}, {"1025", "1024"}},
      {{z, top_k_of(t, 2, Tail::drop), {.divergence = Divergence::reverse_kl}},
       {"drop", "reverse_kl"}},
      {{z, top_k_of(t, 2, Tail::renormalize_teacher), {.divergence = Divergence::jsd}},
       {"renormalize_teacher", "jsd"}},
      {{z, t, {.divergence = Divergence::skew_forward_kl, .beta = 1}},
       {"skew_forward_kl is always 0 at beta 1"}},
      {{z, t, {.divergence = Divergence::skew_reverse_kl, .beta = 0}},
       {"skew_reverse_kl is always 0 at beta 0"}},
      {{z, t, {.temperature = 0}}, {"temperature", "is 0"}},
      {{z, t, {.temperature = not_a_number}}, {"temperature", "nan"}},
      {{z, t, {.beta = 1.5}}, {"beta", "1.5"}},
      {{z, t, {.soft_weight = inf}}, {"soft_weight", "inf"}},
      {{z, t, {.hard_weight = 0.5}}, {"hard_weight", "0.5", "labels"}},
      {{z, t, {.labels = y, .label_smoothing = 0.1}}, {"label_smoothing", "hard_weight"}},
      {{z, {}, {.labels = y, .label_smoothing = 1.1}}, {"label_smoothing", "1.1"}},
      {{z, {}, {.labels = y, .z_loss = -1}}, {"z_loss", "-1"}},
      {{z, t, {.weights = normal({3})}}, {"weights", "[3]"}},
      {{z, t, {.weights = floats({1, -0.5}, {2})}}, {"weights", "-0.5"}},
      {{z, t, {.divisor = 0}}, {"divisor is 0", "2 rows count"}},
      {{z, t, {.reduction = Reduction::sum, .divisor = 2}}, {"divisor", "mean"}},
      {{head, t, {.chunk_rows = 0}}, {"chunk_rows", "is 0"}},
      {{Head{wide({1LL << 40, 1}), wide({1 << 24, 1})}, {}, {.labels = y}}, {"overflows"}},
      {{wide({1LL << 30, 2}), wide({1LL << 30, 2})}, {"1073741824", "limit"}},
  };
  const auto right = cross_entropy(z, y).value.item<double>();
  for (const auto& [call, parts] : cases) {
    for (const Method method : {Method::dense, Method::fused}) {
      EXPECT_TRUE(throws([&, &call = call] { call.with(method)(); }, parts));
      EXPECT_EQ(cross_entropy(z, y).value.item<double>(), right);
    }
  }
}

TEST_P(LossError, DivisorOfZeroIsFineIfNoRowCounts) {
  for (const Method method : {Method::dense, Method::fused}) {
    const Head head{leaf(normal({2, 3}, 1, DType::bf16)), leaf(normal({5, 3}, 1, DType::bf16))};
    const Loss loss = cross_entropy(head, ids({-100, -100}), {.divisor = 0, .method = method});
    loss.value.backward();
    EXPECT_EQ(loss.value.item<double>(), 0);
    EXPECT_EQ(values(head.weight.grad()), Values(15));
  }
}

TEST_P(LossError, FailedCallLeavesLogitsWholeOrMarked) {
  const Tensor z = leaf(normal({2, 5}));
  const Values before = values(z);
  const TopK bad{ids({0, 1, 2, 9}, {2, 2}), floats({-1, -2, -1, -2}, {2, 2})};
  EXPECT_TRUE(throws([&] { distill(z, bad, {.overwrite_logits = true}); }, {"ids has 9"}));
  if (device.is_cpu()) {
    EXPECT_EQ(values(z), before);
  } else {
    EXPECT_TRUE(throws([&] { values(z); }, {"overwrite_logits"}));
  }

  const Tensor wide = leaf(normal({1024, 8000})), weights = arange(1024, DType::i64, device) > 0;
  const Head teacher{normal({1024, 4}), normal({8000, 4})};
  const auto total = sum(wide).item<double>();
  empty_cache(device);
  set_memory_limit(device, memory_stats(device).reserved_bytes + (8 << 20));
  std::vector<Tensor> filling;  // A cached segment might have room for the chunk.
  EXPECT_THROW(while (true) filling.push_back(empty({4 << 20}, DType::f32, device)), OutOfMemory);
  const LossOptions options{.weights = weights, .chunk_rows = 1024, .overwrite_logits = true};
  EXPECT_THROW(distill(wide, teacher, options), OutOfMemory);
  EXPECT_EQ(sum(wide).item<double>(), total);
}

TEST_P(LossError, NoRoomForTheSlotsLeavesTheLogitsWhole) {
  if (device.is_cpu()) GTEST_SKIP() << "the CPU holds one row's slots at a time";
  const Tensor z = leaf(normal({2048, 100000}));
  const TopK teacher{labels_for({2048, max_top_k}, 100000), normal({2048, max_top_k}) - 9};
  const auto total = sum(z).item<double>();
  empty_cache(device);
  set_memory_limit(device, memory_stats(device).reserved_bytes + (8 << 20));
  std::vector<Tensor> filling;
  EXPECT_THROW(while (true) filling.push_back(empty({4 << 20}, DType::f32, device)), OutOfMemory);
  EXPECT_THROW(distill(z, teacher, {.overwrite_logits = true}), OutOfMemory);
  EXPECT_EQ(sum(z).item<double>(), total);
}

TEST_P(LossError, FaultIsThrownInTheThreadThatCausedIt) {
  if (device.is_cpu()) GTEST_SKIP() << "the CPU throws at once";
  const Tensor z = normal({2, 5});
  cross_entropy(z, ids({1, 99}));
  std::thread([&] { EXPECT_NO_THROW(cross_entropy(z, ids({1, 2})).value.item<double>()); }).join();
  EXPECT_TRUE(throws([] {}, {"labels has 99"}));
  // The fault of a thread that has ended is not lost.
  std::thread([&] { cross_entropy(z, ids({1, 77})); }).join();
  EXPECT_TRUE(throws([] {}, {"labels has 77"}));
}

// A GPU throws only later, and an optimizer may step first. Muted, the CPU carries on as it does.
TEST_P(LossError, BadValueSpoilsTheLossAndItsGradient) {
  using Objective = std::function<Tensor(const Student&, Method)>;
  const Tensor y = ids({1, 2}), bad_ids = ids({0, 1, 2, -100}, {2, 2}), bad = floats({1, -1}, {2});
  const TopK top{bad_ids, floats({-1, -2, -1, -2}, {2, 2})};
  const auto loss = [](const Teacher& teacher, const LossOptions& given) -> Objective {
    return [=](const Student& student, Method method) {
      LossOptions options = given;
      options.method = method;
      return distill(student, teacher, options).value;
    };
  };
  const auto scored = [](const Tensor& asked, const Tensor& weights) -> Objective {
    return [=](const Student& student, Method method) {
      return sum(log_probs(student, asked, {.weights = weights, .method = method}).values);
    };
  };
  const Tensor t = normal({2, 64});
  const std::map<std::string, Objective> cases{
      {"label", loss(t, {.labels = ids({1, 99}), .hard_weight = 1})},
      {"weight", loss(t, {.weights = bad})},
      {"divisor", loss(t, {.divisor = 0})},
      {"top k's id", loss(top, {})},
      {"log_probs' id", scored(bad_ids, {})},
      {"log_probs' weight", scored(unsqueeze(y, 1), bad)}};
  const kernels::MutedErrorFlags muted;
  for (const auto& [name, objective] : cases) {
    for (const Method method : {Method::fused, Method::dense}) {
      for (const bool is_head : {false, true}) {
        SCOPED_TRACE(testing::Message() << name << ", " << to_string(method) << ", " << is_head);
        const Tensor x = leaf(normal({2, 64}));
        const Tensor value = objective(is_head ? Student(Head{x, normal({64, 64})}) : x, method);
        value.backward();
        EXPECT_TRUE(std::isnan(value.item<double>()));
        EXPECT_TRUE(std::isnan(sum(x.grad()).item<double>()));
      }
    }
  }
}

TEST_P(LossError, DevicesThatDiffer) {
  if (device.is_cpu()) GTEST_SKIP() << "needs two devices";
  const Tensor z = normal({2, 5});
  EXPECT_TRUE(throws([&] { distill(z, randn({2, 5})); }, {"teacher", "cpu", "cuda:0"}));
  EXPECT_TRUE(throws([&] { cross_entropy(z, arange(2)); }, {"labels", "cpu", "cuda:0"}));
  EXPECT_TRUE(throws([&] { distill(Head{z, randn({5, 5})}, z); }, {"weight", "cpu", "cuda:0"}));
}

TEST_P(LossError, BadLabelOnAGpuGivesNan) {
  if (device.is_cpu()) GTEST_SKIP() << "the CPU throws at once";
  const Loss loss = cross_entropy(normal({2, 5}), ids({1, 99}));
  EXPECT_TRUE(throws([&] { loss.value.item<double>(); }, {"labels", "99"}));
  EXPECT_TRUE(std::isnan(loss.value.item<double>()));
}

}  // namespace
}  // namespace fusel::test
