// The promised accuracy at real sizes.

#include "loss_support.h"

namespace fusel::test {
namespace {

ON_EACH_PATH(LossAtSize);

losses::Path in_32_bits(Device device) {
  return has_epilogues(device) ? losses::Path::wide : losses::Path::chunked;
}

TEST_P(LossAtSize, StudentCloseToItsTeacher) {
  const std::int64_t rows = device.is_cuda() ? 128 : 16, vocab = 128256, hidden = 16;
  const Tensor weight = normal({vocab, hidden}, 6 / std::sqrt(hidden), DType::bf16);
  const Tensor theirs = normal({rows, hidden}, 1, DType::bf16);
  const Tensor ours = (theirs + normal({rows, hidden}, 0.05)).to(DType::bf16);
  const TopK top = top_k_of(linear(theirs, weight, {}, DType::f32), 64);
  for (const DType dtype : {DType::bf16, DType::f32}) {
    const Head student{leaf(ours.to(dtype)), leaf(weight.to(dtype))};
    for (const auto& [teacher, divergence] :
         {std::pair<Teacher, Divergence>{Head{theirs, weight}, Divergence::jsd},
          {Head{theirs, weight}, Divergence::forward_kl},
          {Head{theirs, weight}, Divergence::reverse_kl},
          {top, Divergence::forward_kl}}) {
      const Call call{student, teacher, {.divergence = divergence}};
      EXPECT_TRUE(within(measure(call, Scale::real), {1e-3, promised(dtype).gradient}))
          << describe(call);
      const bool quantized =
          has_epilogues(device) && dtype == DType::bf16 && std::holds_alternative<Head>(teacher);
      EXPECT_EQ(losses::last_path() == losses::Path::quantized, quantized);
    }
  }
}

// The slots' terms and the tail's nearly cancel, in the same way in every row.
TEST_P(LossAtSize, TopKWhoseMixtureIsNearOneSide) {
  const Tensor z = normal({64, 2000}, 0.5);
  const Tensor ids = expand(arange(2, DType::i64, z.device()), {64, 2});
  for (const double mass : {0.6, 0.9}) {
    const TopK top{ids, full({64, 2}, std::log(mass / 2), DType::f32, z.device())};
    for (const auto& [divergence, beta] : {std::pair{Divergence::skew_forward_kl, 0.9},
                                           {Divergence::skew_forward_kl, 0.99},
                                           {Divergence::skew_reverse_kl, 0.1},
                                           {Divergence::jsd, 0.999}})
      EXPECT_TRUE(accurate({leaf(z), top, {.divergence = divergence, .beta = beta}})) << mass;
  }
}

TEST_P(LossAtSize, EntropyOfAConfidentRow) {
  for (const Method method : {Method::dense, Method::fused}) {
    const Tensor z = from_vector(std::vector{20.F, 0.F}).to(device), one = ones({}).to(device);
    const LogProbsCall call{leaf(z),
                            full({1}, -1, DType::i64, device),
                            {.entropy = true, .method = method},
                            {view(one, {1}), one}};
    EXPECT_TRUE(within(measure(call, Scale::tiny), promised(DType::f32))) << to_string(method);
  }
}

// The hidden states differ by little more than their own rounding, and the likeliest columns share
// a tile.
TEST_P(LossAtSize, StudentTenTimesCloser) {
  const std::int64_t rows = 128, vocab = 250, hidden = 64;
  const Tensor weight = normal({vocab, hidden}, 6 / std::sqrt(hidden), DType::bf16);
  const Tensor theirs = normal({rows, hidden}, 1, DType::bf16);
  const Head student{leaf((theirs + normal({rows, hidden}, 0.005)).to(DType::bf16)), leaf(weight)};
  for (const Divergence divergence :
       {Divergence::forward_kl, Divergence::reverse_kl, Divergence::jsd}) {
    const Call call{student, Head{theirs, weight}, {.divergence = divergence}};
    EXPECT_TRUE(within(measure(call, Scale::real), {1e-3, promised(DType::bf16).gradient}))
        << describe(call);
    EXPECT_EQ(losses::last_path() == losses::Path::quantized, has_epilogues(device));
  }
}

// Only one hidden value in each row differs, so the logits do by about 1e-3. The longer rows do
// not fit a block.
TEST_P(LossAtSize, StudentTooCloseForQuantizedLogits) {
  const std::int64_t rows = 261, hidden = 16;
  for (const std::int64_t vocab : {250, device.is_cuda() ? 50257 : 1001}) {
    const Tensor weight = normal({vocab, hidden}, 1 / std::sqrt(hidden), DType::bf16);
    const Tensor theirs = normal({rows, hidden}, 1, DType::bf16), ours = theirs.clone();
    select(theirs, 1, 0).fill_(0);
    select(ours, 1, 0).fill_(0.004);
    for (const Divergence divergence :
         {Divergence::forward_kl, Divergence::reverse_kl, Divergence::jsd}) {
      const Call call{Head{leaf(ours), leaf(weight)},
                      Head{theirs, weight},
                      {.divergence = divergence, .chunk_rows = 131, .metrics = true}};
      const Errors found = measure(call, Scale::real);
      EXPECT_LT(found.gradient, promised(DType::bf16).gradient) << describe(call);
      EXPECT_EQ(losses::last_path(), in_32_bits(device));
    }
  }
}

// The first chunk is far apart but counts for almost nothing, so its gradients must be thrown away.
TEST_P(LossAtSize, OnlyALaterChunkIsTooClose) {
  const std::int64_t rows = 384, vocab = 1001, hidden = 16;
  const Tensor weight = normal({vocab, hidden}, 1 / std::sqrt(hidden), DType::bf16);
  const Tensor theirs = normal({rows, hidden}, 1, DType::bf16), ours = theirs.clone();
  select(theirs, 1, 0).fill_(0);
  select(ours, 1, 0).fill_(0.004);
  narrow(ours, 0, 0, 128).copy_(normal({128, hidden}, 1, DType::bf16));
  const Tensor weights =
      where(arange(rows, DType::i64, device) < 128, 1e-5, ones({rows}, DType::f32, device));
  const Call call{Head{leaf(ours), leaf(weight)},
                  Head{theirs, weight},
                  {.weights = weights, .chunk_rows = 128}};
  EXPECT_LT(measure(call, Scale::real).gradient, promised(DType::bf16).gradient);
  EXPECT_EQ(losses::last_path(), in_32_bits(device));
}

// The heads are far apart in the first 4096 columns, which are sampled, but those have no mass.
TEST_P(LossAtSize, OnlyTheSampledColumnsAreFarApart) {
  const std::int64_t rows = 128, sampled = 4096, vocab = sampled + 1001, hidden = 16;
  const Tensor weight = normal({vocab, hidden}, 1 / std::sqrt(hidden), DType::bf16);
  const Tensor theirs = normal({rows, hidden}, 1, DType::bf16);
  select(theirs, 1, 0).fill_(0);
  select(theirs, 1, 1).fill_(1);
  const Tensor ours = theirs.clone(), other_weight = weight.clone();
  select(ours, 1, 0).fill_(0.004);
  narrow(other_weight, 0, 0, sampled).mul_(-1);
  for (const Tensor& w : {weight, other_weight}) select(narrow(w, 0, 0, sampled), 1, 1).fill_(-40);
  const Call call{Head{leaf(ours), leaf(weight)}, Head{theirs, other_weight}};
  EXPECT_LT(measure(call, Scale::real).gradient, promised(DType::bf16).gradient);
  EXPECT_EQ(losses::last_path(), in_32_bits(device));
}

// Half the rows are as close as those above, and a mask keeps only them. The others are far apart,
// so the chunk as a whole is not close. Each kind of head has its own way to the gradient.
TEST_P(LossAtSize, AMaskThatKeepsOnlyTheCloseRows) {
  const std::int64_t rows = 256, vocab = 1001, hidden = 16;
  const Tensor weight = normal({vocab, hidden}, 1 / std::sqrt(hidden), DType::bf16);
  const Tensor theirs = normal({rows, hidden}, 1, DType::bf16), ours = theirs.clone();
  select(theirs, 1, 0).fill_(0);
  select(ours, 1, 0).fill_(0.004);
  narrow(ours, 0, rows / 2, rows / 2).copy_(normal({rows / 2, hidden}, 1, DType::bf16));
  const Tensor mask = (arange(rows, DType::i64, device) < rows / 2).to(DType::f32);
  for (const auto& [learns, chunk_rows] : {std::pair{false, rows}, {true, rows}, {true, 200}}) {
    for (const Divergence divergence : {Divergence::forward_kl, Divergence::jsd}) {
      const Call call{
          Head{leaf(ours), learns ? leaf(weight) : weight},
          Head{theirs, weight},
          {.divergence = divergence, .reduction = Reduction::none, .chunk_rows = chunk_rows},
          mask};
      EXPECT_TRUE(accurate(call));
      EXPECT_EQ(losses::last_path(), in_32_bits(device));
    }
  }
}

TEST_P(LossAtSize, LogitsOfSeveralHundred) {
  const std::int64_t rows = 160, vocab = 600, hidden = 4096;
  for (const DType dtype : {DType::bf16, DType::f32}) {
    const Head student{leaf(normal({rows, hidden}, 1, dtype)),
                       leaf(normal({vocab, hidden}, 1, dtype))};
    const Tensor teacher = normal({rows, vocab}, 3);
    EXPECT_TRUE(accurate({student, {}, {.labels = labels_for({rows}, vocab)}}));
    EXPECT_TRUE(accurate({student, top_k_of(teacher, 8)}));
    EXPECT_TRUE(accurate({student, teacher}));
    const Head other{normal({rows, 1024}, 1, dtype), normal({vocab, 1024}, 1, dtype)};
    for (const Divergence divergence : {Divergence::forward_kl, Divergence::reverse_kl}) {
      EXPECT_TRUE(
          accurate({student, other, {.divergence = divergence, .reduction = Reduction::none}}));
      EXPECT_TRUE(accurate({student, other, {.divergence = divergence}}));
      EXPECT_EQ(losses::last_path() == losses::Path::quantized,
                has_epilogues(device) && dtype == DType::bf16);
    }
  }
}

// The first rows' largest logits lie far above every other tile, and the rest lie far below zero.
TEST_P(LossAtSize, ConfidentRowsAndDistantLogits) {
  const std::int64_t rows = 300, vocab = 1100, hidden = 136;
  const Tensor weight = normal({vocab, hidden}, 0.25, DType::bf16),
               labels = labels_for({rows}, vocab);
  const Tensor x = normal({rows, hidden}, 1, DType::bf16);
  narrow(x, 0, 0, 100).add_(embedding(weight, narrow(labels, 0, 0, 100)), 16);
  select(weight, 1, 0).fill_(1);
  select(narrow(x, 0, 100, 200), 1, 0).fill_(-100);
  const Head head{leaf(x), leaf(weight)};
  const Tensor teacher = linear(x, weight, {}, DType::f32) / 16;
  EXPECT_TRUE(accurate({head, {}, {.labels = labels}}));
  for (const Tail tail : tails) EXPECT_TRUE(accurate({head, top_k_of(teacher, 5, tail)}));
  EXPECT_EQ(losses::last_path() == losses::Path::exp_epilogue, has_epilogues(device));
  select(head.hidden.detach(), 0, 7).fill_(not_a_number);
  EXPECT_TRUE(std::isnan(cross_entropy(head, labels).value.item<double>()));
}

TEST_P(LossAtSize, TinyLossesKeepTheirRelativePrecision) {
  const Tensor weight = normal({500, 64}, 1, DType::bf16), labels = labels_for({200}, 500);
  const Tensor rows = embedding(weight, labels).to(DType::f32);
  const Head head{leaf((30 * rows / sum(rows * rows, 1, true)).to(DType::bf16)), leaf(weight)};
  EXPECT_LT(cross_entropy(head, labels).value.item<double>(), 1e-5);
  EXPECT_TRUE(accurate({head, {}, {.labels = labels}}));
}

// The student has about 1e-7 of its mass on the teacher's ids, and a bounded divergence then has a
// gradient of that size.
TEST_P(LossAtSize, ATailThatHoldsNearlyAllTheStudentsMassDoesNotCancel) {
  const Tensor teacher = normal({64, 500}, 1), student = normal({64, 500}, 1);
  narrow(teacher, 1, 0, 5).fill_(6);
  narrow(student, 1, 0, 5).add_(-12);
  for (const Divergence divergence : divergences) {
    const Call call{leaf(student), top_k_of(teacher, 5), {.divergence = divergence}};
    EXPECT_TRUE(accurate(call));
    EXPECT_TRUE(accurate(call.with(Method::dense)));
  }
}

// The same comes about by itself between two unrelated models with sharp distributions.
TEST_P(LossAtSize, BothMethodsKeepABucketsGradientAtARealVocabulary) {
  for (int seed = 0; seed < 3; ++seed) {
    manual_seed(seed);
    const Tensor student = normal({4, 49152}, 6), teacher = normal({4, 49152}, 6);
    for (const Divergence divergence : divergences) {
      const Call call{leaf(student), top_k(teacher, 32), {.divergence = divergence}};
      EXPECT_TRUE(accurate(call));
      EXPECT_TRUE(accurate(call.with(Method::dense)));
    }
  }
}

TEST_P(LossAtSize, SparseMatchesDenseRowByRow) {
  for (int seed = 0; seed < 20; ++seed) {
    manual_seed(seed);
    const Tensor student = 1 + normal({8, 32000}, 10), teacher = 1 + normal({8, 32000}, 10);
    for (const Tail tail : tails) {
      const Call call{student, top_k_of(teacher, 8, tail), {.reduction = Reduction::none}};
      EXPECT_TRUE(close(call().value, values(call.with(Method::dense)().value), 1.3e-6, 1e-5))
          << "seed " << seed << ", " << to_string(tail);
    }
  }
}

TEST_P(LossAtSize, AnyVocabularyAndTheLargestK) {
  for (const std::int64_t vocab : {1, 255, 257, 50257, 262144, 1048577}) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      const Tensor student = leaf(normal({3, vocab}, 3, dtype)),
                   teacher = normal({3, vocab}, 3, dtype);
      const LossOptions options{
          .divergence = Divergence::jsd, .labels = labels_for({3}, vocab), .hard_weight = 0.5};
      const Scale scale = vocab == 1 ? Scale::tiny : Scale::real;
      EXPECT_TRUE(accurate({student, teacher, options}, scale));
      EXPECT_TRUE(
          accurate({student, top_k_of(teacher, std::min(vocab, max_top_k)), options}, scale));
      const Head head{leaf(normal({3, 8}, 1, dtype)), leaf(normal({vocab, 8}, 1, dtype))};
      EXPECT_TRUE(accurate({head, teacher, options}, scale));
    }
  }
}

// An untrained student gives every label's entry the same gradient, so roundings do not average
// out.
TEST_P(LossAtSize, EqualEntriesAreRoundedOnce) {
  const Tensor z = leaf(zeros({130, 2000}, DType::bf16, device)), labels = labels_for({130}, 2000);
  // Both factors land just past a tie, so two roundings would add up to 7e-3.
  EXPECT_TRUE(accurate({z, {}, {.labels = labels, .divisor = 127.4}, floats({0.251}, {})}));
}

TEST_P(LossAtSize, GradientsOfOneRowAreRoundedOnce) {
  for (int seed = 0; seed < 200 && !HasFailure(); ++seed) {
    manual_seed(seed);
    const auto drawn = [&](const Shape& shape) { return leaf(normal(shape, 1, DType::bf16)); };
    const Head head{drawn({1, 1}), leaf(floats({0.5, -1}, {2, 1}, DType::bf16)), drawn({2})};
    const Call call{head, {}, {.labels = ids({0})}, floats({0.97}, {})};
    EXPECT_TRUE(accurate(call)) << "seed " << seed;
  }
}

TEST_P(LossAtSize, Bf16WeightGradientOverAnyNumberOfChunks) {
  const std::int64_t rows = 1024, vocab = 8200, hidden = 128;
  const Head head{normal({rows, hidden}, 1, DType::bf16),
                  leaf(normal({vocab, hidden}, 0.25, DType::bf16))};
  const Tensor labels = labels_for({rows}, vocab);
  for (const std::int64_t chunk_rows : {128, 16}) {
    EXPECT_TRUE(accurate({head,
                          {},
                          {.labels = labels, .divisor = 1021, .chunk_rows = chunk_rows},
                          floats({0.37}, {})}));
  }
}

// On Hopper a weight gradient this large is summed by another of cuBLAS's routes.
TEST_P(LossAtSize, LargeWeightGradientInBf16AndInF32) {
  if (device.is_cpu()) GTEST_SKIP() << "takes minutes";
  const std::int64_t rows = 1280, vocab = 32003, hidden = 640;
  const Head head{normal({rows, hidden}, 1, DType::bf16),
                  leaf(normal({vocab, hidden}, 0.1, DType::bf16))};
  const Head exact{head.hidden.to(DType::f64), leaf(head.weight.detach().to(DType::f64))};
  const Tensor labels = labels_for({rows}, vocab);
  cross_entropy(exact, labels, {.method = Method::dense}).value.backward();
  const std::vector<double> wanted = values(exact.weight.grad());
  for (const std::int64_t chunk_rows : {512, 128}) {
    head.weight.set_grad({});
    cross_entropy(head, labels, {.chunk_rows = chunk_rows}).value.backward();
    EXPECT_LT(relative_error(head.weight.grad(), wanted), promised(DType::bf16).gradient);
  }
}

// A GPU plans and packs 4096 rows at a time.
TEST_P(LossAtSize, ThousandsOfRowsWithSomeSkipped) {
  const Shape batch{7, 1301};
  const Head head{leaf(normal(batch.appending(8), 1)), leaf(normal({40, 8}, 1))};
  const auto chance = [&] { return rand(batch, DType::f32, device); };
  EXPECT_TRUE(accurate({head,
                        {},
                        {.labels = where(chance() < 0.3, -100, labels_for(batch, 40)),
                         .shift = true,
                         .weights = chance() * (chance() < 0.8)}}));
}

// With this many, a GPU asks for rows ahead, and streams them when it has no gradient to write.
TEST_P(LossAtSize, HundredsOfLongRows) {
  const std::int64_t rows = 410, vocab = 18001;
  const Tensor student = leaf(normal({rows, vocab}, 3));
  const TopK teacher = top_k_of(normal({rows, vocab}, 3), 9);
  const Tensor weights = rand({rows}, DType::f32, device) < 0.8;
  for (const Reduction reduction : {Reduction::mean, Reduction::none}) {
    EXPECT_TRUE(accurate({student, teacher, {.weights = weights, .reduction = reduction}}));
  }
}

// A GPU summarizes the slots in the row kernel for the first, and before it for the others.
TEST_P(LossAtSize, MostSlotsOnShortAndLongRows) {
  for (const std::int64_t vocab : {5001, 18001, 130001}) {
    const Tensor student = leaf(normal({5, vocab}, 3));
    const TopK teacher = top_k_of(student + normal({5, vocab}), max_top_k);
    EXPECT_TRUE(accurate({student, teacher, {.labels = labels_for({5}, vocab), .hard_weight = 1}}));
  }
}

TEST_P(LossAtSize, SameBitsOnEveryRun) {
  const Head head{leaf(normal({300, 64}, 1, DType::bf16)),
                  leaf(normal({40000, 64}, 0.4, DType::bf16))};
  const Tensor teacher = normal({300, 40000}, 3), labels = labels_for({300}, 40000);
  for (const Teacher& target : {Teacher(teacher), Teacher(top_k_of(teacher, 32)),
                                Teacher(Head{normal({300, 64}, 1, DType::bf16), head.weight})}) {
    const auto run = [&] {
      head.hidden.set_grad({});
      head.weight.set_grad({});
      const Loss loss = distill(head, target, {.labels = labels, .hard_weight = 1});
      loss.value.backward();
      return std::vector{values(loss.value), values(head.hidden.grad()),
                         values(head.weight.grad())};
    };
    EXPECT_TRUE(run() == run());
  }
}

TEST_P(LossAtSize, PastTwoToThe31Elements) {
  if (device.is_cpu()) GTEST_SKIP() << "needs tens of gigabytes";
  const std::int64_t rows = 14136, vocab = 151936;
  const Tensor hidden = normal({rows, 16}, 1, DType::bf16),
               weight = normal({vocab, 16}, 0.7, DType::bf16);
  const Tensor labels = labels_for({rows}, vocab);
  const auto last = [](const Tensor& x) { return narrow(x.detach(), 0, -1, 1); };
  for (const Method method : {Method::fused, Method::dense}) {
    for (const bool head : {false, true}) {
      const Tensor all = (head ? hidden.clone() : linear(hidden, weight)).requires_grad_(),
                   alone = leaf(last(all));
      const LossOptions options{.reduction = Reduction::sum, .method = method, .chunk_rows = rows};
      const auto student = [&](const Tensor& x) {
        return head ? Student(Head{x, weight}) : Student(x);
      };
      cross_entropy(student(all), labels, options).value.backward();
      cross_entropy(student(alone), last(labels), options).value.backward();
      EXPECT_LT(relative_error(last(all.grad()), values(alone.grad())), head ? 1e-2 : 1e-6);
    }
  }
  empty_cache(device);
}

}  // namespace
}  // namespace fusel::test
