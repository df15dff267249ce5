// The hard cases of loss_cases_test.cpp, at the size and in the dtype that reach each path. Every
// call asserts which path it took.

#include "loss_support.h"

namespace fusel::test {
namespace {

using losses::Path;
constexpr std::int64_t rows = 160;

class LossPath : public OnDevice {
 protected:
  /// A bf16 head whose logits are `z` in every row. Its weight is an identity, padded for TMA.
  Head head_of(const Values& z) const {
    const auto vocab = std::ssize(z), width = (vocab + 7) / 8 * 8;
    const Tensor hidden = zeros({rows, width}, DType::bf16, device);
    narrow(hidden, 1, 0, vocab).copy_(floats(z, {vocab}));
    const Tensor identity = unsqueeze(arange(vocab), 1) == arange(width);
    return {leaf(hidden), leaf(identity.to(DType::bf16).to(device))};
  }
  Tensor each_row(const Tensor& x) const { return expand(x, Shape{rows, x.numel()}).contiguous(); }
  Tensor labels(std::int64_t label) const {
    return full({rows}, static_cast<double>(label), DType::i64, device);
  }
  TopK top(const Ids& columns, const Values& probs, Tail tail = Tail::bucket) const {
    return {each_row(ids(columns)), each_row(log(floats(probs, {std::ssize(probs)}))), tail};
  }

  Path sparse_head_path() const {
    return takes_exp_epilogue(device) ? Path::exp_epilogue : Path::chunked;
  }
  void check(const Call& call, Scale scale = Scale::tiny) const {
    EXPECT_TRUE(accurate(call, scale));
    EXPECT_EQ(losses::last_path(), sparse_head_path());
  }
};
INSTANTIATE_TEST_SUITE_P(, LossPath, testing::Values(Where::cpu, Where::cuda, Where::portable),
                         name_of);

TEST_P(LossPath, EachPathRuns) {
  const Head head = head_of({1, 2, 3});
  const Tensor z = leaf(normal({rows, 3}));
  for (const auto& [call, path] : {std::pair{Call{z, z.detach()}, Path::logits},
                                   {Call{head, z.detach()}, Path::chunked},
                                   {Call{z, head}, Path::chunked},
                                   {Call{head, {}, {.labels = labels(1)}}, sparse_head_path()}}) {
    EXPECT_TRUE(accurate(call, Scale::tiny));
    EXPECT_EQ(losses::last_path(), path);
  }
}

TEST_P(LossPath, ConfidentRowKeepsItsGradient) {
  check({head_of({20, 0, -1}), {}, {.labels = labels(0)}}, Scale::real);
  check({head_of({300, -300, 0}), {}, {.labels = labels(1), .z_loss = 1e-4}}, Scale::real);
}

TEST_P(LossPath, TilePaddingAndPaddedColumnsDoNotCount) {
  check({head_of(Values(257, -20)), {}, {.labels = labels(256)}});
  check({head_of({1, 2, 90, 80}), top({0, 3}, {0.5, 0.25}), {.vocab_size = 2}});
}

TEST_P(LossPath, EveryTailAndDivergenceWithRepeatedAndEmptySlots) {
  for (const Tail tail : tails) {
    for (const Divergence divergence : divergences) {
      if (!allows(divergence, tail)) continue;
      check({head_of({0.5, -1, 2, 0, 1}),
             top({2, -1, 0, 2}, {0.25, 0.5, 0.125, 0.25}, tail),
             {.divergence = divergence, .labels = labels(4), .hard_weight = 0.5}});
    }
  }
}

TEST_P(LossPath, FarTailDoesNotUnderflow) {
  check({head_of({120, 0, 1}), top({0}, {0.5})}, Scale::real);
}

TEST_P(LossPath, GarbageInASkippedRowChangesNothingAndEachRowTakesItsOwnUpstream) {
  const Head head = head_of({1, 2, 3});
  const Tensor weights = arange(rows, DType::i64, device) != 7;
  select(head.hidden.detach(), 0, 7).fill_(not_a_number);
  check({head, {}, {.labels = labels(1), .weights = weights}});
  check({head,
         {},
         {.labels = labels(1), .weights = weights, .reduction = Reduction::none},
         normal({rows})});
  EXPECT_TRUE(std::isnan(cross_entropy(head, labels(1)).value.item<double>()));
  EXPECT_EQ(losses::last_path(), sparse_head_path());
}

}  // namespace
}  // namespace fusel::test
