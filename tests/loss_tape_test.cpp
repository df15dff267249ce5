// The losses among other ops on a tape, and the memory that they take.

#include "loss_support.h"

namespace fusel::test {
namespace {

ON_EACH_PATH(LossOnTape);

TEST_P(LossOnTape, GradcheckOfEveryPairing) {
  const auto draw = [&](const Shape& shape) { return normal(shape, 1, DType::f64); };
  const Tensor z = draw({2, 5});
  std::vector<std::optional<Teacher>> teachers{
      {}, z, Head{draw({2, 3}), draw({5, 3})}, Probs{softmax(z, 1)}};
  for (const Tail tail : tails) teachers.emplace_back(top_k_of(z, 2, tail));

  for (const auto& teacher : teachers) {
    const auto* top = teacher ? std::get_if<TopK>(&*teacher) : nullptr;
    for (const Divergence divergence : divergences) {
      if (top != nullptr ? !allows(divergence, top->tail)
                         : !teacher && divergence != Divergence::forward_kl)
        continue;
      Call call{z,
                teacher,
                {.divergence = divergence,
                 .labels = ids({1, 4}),
                 .label_smoothing = 0.1,
                 .z_loss = 0.01}};
      if (teacher) call.options.temperature = call.options.hard_weight = 0.7;
      for (const Method method : {Method::dense, Method::fused}) {
        const auto loss = [&](const Tensors& x) {
          call.student = x.size() == 1 ? Student(x[0]) : Student(Head{x[0], x[1], x[2], 0.8, 3});
          return call.with(method)().value;
        };
        EXPECT_TRUE(gradcheck(loss, {leaf(draw({2, 5}))})) << describe(call);
        EXPECT_TRUE(gradcheck(loss, {leaf(draw({2, 2})), leaf(draw({5, 2})), leaf(draw({5}))}))
            << describe(call);
      }
    }
  }
}

TEST_P(LossOnTape, TwoBackwardPassesAccumulate) {
  const Tensor hidden = leaf(normal({6, 4})), weight = leaf(normal({9, 4})),
               labels = labels_for({6}, 9);
  for (const Reduction reduction : {Reduction::mean, Reduction::none}) {
    for (const bool head : {false, true}) {
      const auto gradient = [&](Method method) {
        weight.set_grad(ones_like(weight));
        const Student student =
            head ? Student(Head{hidden, weight}) : Student(linear(hidden, weight));
        const Tensor loss =
            sum(cross_entropy(student, labels,
                              {.reduction = reduction, .method = method, .overwrite_logits = true})
                    .value);
        (loss * 3).backward({.retain_graph = true});
        (loss * 0.5).backward();
        EXPECT_TRUE(throws([&] { loss.backward(); }, {"retain_graph"}));
        return weight.grad();
      };
      EXPECT_LT(relative_error(gradient(Method::fused), values(gradient(Method::dense))), 1e-5);
    }
  }
}

TEST_P(LossOnTape, SeveralLossesOnATiedHead) {
  const Tensor tokens = labels_for({2, 7}, 11), teacher = normal({2, 7, 11}, 2, DType::f64);
  const auto loss = [&](const Tensors& x) {
    const Head head{tanh(embedding(x[0], tokens)), x[0]};
    return cross_entropy(head, tokens, {.shift = true, .chunk_rows = 5}).value +
           0.3 * distill(head, teacher, {.divergence = Divergence::jsd}).value -
           sum(distill(linear(head.hidden, x[0]), top_k_of(teacher, 3),
                       {.reduction = Reduction::none})
                   .value);
  };
  EXPECT_TRUE(gradcheck(loss, {leaf(normal({11, 3}))}));
}

TEST_P(LossOnTape, TeacherGetsNoGradient) {
  const Tensor student = leaf(normal({3, 5})), teacher = leaf(normal({3, 5}));
  for (const Method method : {Method::dense, Method::fused}) {
    distill(student, teacher, {.method = method}).value.backward();
    EXPECT_FALSE(teacher.grad().defined());
    EXPECT_FALSE(distill(student.detach(), teacher, {.method = method}).value.requires_grad());
  }
}

TEST_P(LossOnTape, OverwrittenLogitsCannotBeUsedAgain) {
  const Tensor x = leaf(normal({4, 6})), labels = labels_for({4}, 6);
  const Tensor z = x * 2, earlier = sum(z * z), row = select(z, 0, 1);
  const Loss loss = cross_entropy(z, labels, {.overwrite_logits = true});
  EXPECT_TRUE(throws([&] { sum(z); }, {"overwrite_logits"}));
  EXPECT_TRUE(throws([&] { values(row); }, {"overwrite_logits"}));
  EXPECT_TRUE(throws([&] { (loss.value + earlier).backward(); }, {"overwrite_logits"}));
  EXPECT_FALSE(x.grad().defined());
}

TEST_P(LossOnTape, LogitsThatAreAlsoTheTeacherAreLeftAlone) {
  const Tensor z = leaf(normal({4, 6}));
  const Values before = values(z);
  distill(z, z, {.overwrite_logits = true}).value.backward();
  EXPECT_EQ(values(z), before);
  EXPECT_TRUE(close(z.grad(), Values(24), 0, 1e-6));
}

TEST_P(LossOnTape, WriteBeforeARecomputingBackwardIsAnError) {
  const Head head{leaf(normal({4, 3})), leaf(normal({6, 3}))};
  const Loss loss = cross_entropy(head, labels_for({4}, 6), {.reduction = Reduction::none});
  head.weight.detach().mul_(2);
  EXPECT_TRUE(throws([&] { sum(loss.value).backward(); }, {"cross_entropy", "in place"}));
}

ON_EACH_PATH(LossMemory);

constexpr std::size_t slack = 128 << 10;  // for what is kept of each row

std::size_t bytes(const Tensor& x) { return x.numel() * size_of(x.dtype()); }

TEST_P(LossMemory, LogitsTakeTheGradientAndLittleMore) {
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
    const Tensor teacher = normal({256, 3001});
    for (const Teacher& target : {Teacher(teacher), Teacher(top_k_of(teacher, 64))}) {
      const Tensor z = leaf(normal({256, 3001}, 1, dtype));
      EXPECT_LE(peak_of([&] { distill(z.detach(), target); }), slack);
      EXPECT_LE(peak_of([&] { distill(z, target).value.backward(); }), bytes(z) + slack);
      z.set_grad({});
      EXPECT_LE(peak_of([&] { distill(z, target, {.overwrite_logits = true}).value.backward(); }),
                slack);
    }
  }
}

TEST_P(LossMemory, HeadHasNoRowsTimesVocabularyTerm) {
  const std::int64_t vocab = 4096, hidden = 8, chunk = 32, rows = 1024;
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
    const Head teacher{normal({rows, hidden}, 1, dtype), normal({vocab, hidden}, 1, dtype)};
    const Tensor logits = linear(teacher.hidden, teacher.weight);
    for (const Teacher& target :
         {Teacher(teacher), Teacher(logits), Teacher(top_k_of(logits, 8))}) {
      for (const Reduction reduction : {Reduction::mean, Reduction::none}) {
        const Head head{leaf(teacher.hidden), leaf(teacher.weight)};
        const std::size_t peak = peak_of([&] {
          sum(distill(head, target, {.reduction = reduction, .chunk_rows = chunk}).value)
              .backward();
        });
        EXPECT_LE(peak, 4 * (2 * chunk * vocab + 2 * (vocab + rows) * hidden) + slack);
      }
    }
  }
}

TEST_P(LossMemory, GradientThatNobodyNeedsIsNotMade) {
  const Tensor labels = labels_for({512}, 512);
  const Head both{leaf(normal({512, 512})), leaf(normal({512, 512}, 0.1))};
  const auto peak = [&](const Head& head) {
    return peak_of([&] {
      const Loss loss = cross_entropy(head, labels, {.chunk_rows = 16});
      if (loss.value.requires_grad()) loss.value.backward();
    });
  };
  const std::size_t one = bytes(both.weight);
  EXPECT_GE(peak(both), 2 * one);

  const Head frozen_weight{leaf(both.hidden), both.weight.detach()};
  EXPECT_LE(peak(frozen_weight), one + slack);
  EXPECT_EQ(values(frozen_weight.hidden.grad()), values(both.hidden.grad()));
  const Head frozen_hidden{both.hidden.detach(), leaf(both.weight)};
  EXPECT_LE(peak(frozen_hidden), one + slack);
  EXPECT_EQ(values(frozen_hidden.weight.grad()), values(both.weight.grad()));

  const NoGrad no_grad;
  EXPECT_LE(peak(both), slack);
}

TEST_P(LossMemory, RunningOutLeaksNothing) {
  const Head head{leaf(normal({1024, 8})), leaf(normal({40000, 8}))};
  const Tensor labels = labels_for({1024}, 40000);
  empty_cache(device);
  const MemoryStats before = memory_stats(device);
  set_memory_limit(device, before.reserved_bytes + (40 << 20));
  for (const Method method : {Method::dense, Method::fused}) {
    const auto too_much = [&] {
      cross_entropy(head, labels, {.method = method, .chunk_rows = 1024});
    };
    EXPECT_THROW(too_much(), OutOfMemory);
    EXPECT_TRUE(throws(too_much, {"MiB", "chunk_rows"}));
    EXPECT_EQ(memory_stats(device).allocated_bytes, before.allocated_bytes);
  }
  EXPECT_GT(cross_entropy(head, labels, {.chunk_rows = 64}).value.item<double>(), 0);
}

}  // namespace
}  // namespace fusel::test
