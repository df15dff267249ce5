// Small cases with known answers, each a kind of fault that other libraries have had. Each runs on
// both methods, and on logits and on a head that produces them.

#include "loss_support.h"

namespace fusel::test {
namespace {

class Trial {
 public:
  Trial(Method method, bool head, Device device) : method_(method), head_(head), device_(device) {}

  /// As a head, the logits are its hidden states under an identity weight; columns of -inf in the
  /// first row go into its bias.
  Student student(const Values& z, const Shape& shape, DType dtype = DType::f32) {
    const Tensor logits = from_vector(z, shape).to(dtype).to(device_);
    if (!head_) return input_ = leaf(logits);
    const Tensor columns = arange(logits.size(1), DType::i64, device_);
    const Tensor dead = select(logits, 0, 0) == -inf;
    input_ = leaf(where(dead, 0, logits));
    weight_ = leaf((unsqueeze(columns, 1) == columns).to(dtype));
    return Head{input_, weight_, where(dead, -inf, 0).to(dtype)};
  }

  LossOptions options(LossOptions options = {}, Reduction reduction = Reduction::sum) const {
    options.method = method_;
    options.reduction = reduction;
    return options;
  }

  testing::AssertionResult gives(const Loss& loss, double value, const Values& gradient = {},
                                 double rtol = 2e-5) const {
    const auto result = close(loss.value, {value}, 1e-6, 1e-6);
    if (!result || gradient.empty()) return result;
    input_.set_grad({});
    loss.value.backward();
    return close(input_.grad(), gradient, rtol, 6e-7) << " (of the gradient)";
  }

  bool is_head() const { return head_; }
  const Tensor& input() const { return input_; }
  const Tensor& weight() const { return weight_; }

 private:
  Method method_;
  bool head_;
  Device device_;
  Tensor input_, weight_;
};

void each_way(Device device, const std::function<void(Trial&)>& body) {
  for (const Method method : {Method::dense, Method::fused}) {
    for (const bool head : {false, true}) {
      SCOPED_TRACE(std::string(method == Method::dense ? "dense" : "fused") +
                   (head ? " on a head" : " on logits"));
      Trial trial(method, head, device);
      body(trial);
    }
  }
}

Values logs(Values p) {
  for (double& v : p) v = std::log(v);
  return p;
}

using std::numbers::ln2;

ON_EACH_PATH(LossCase);

TEST_P(LossCase, LogitsAreNotRoundedEarly) {
  each_way(device, [&](Trial& t) {
    const Head head{floats({1, 1}, {1, 2}, DType::bf16),
                    leaf(floats({32, .125, 32, 0}, {2, 2}, DType::bf16))};
    const Student student =
        t.is_head() ? Student(head) : Student(linear(head.hidden, head.weight, {}, DType::f32));
    distill(student, floats({0, 0}, {1, 2}), t.options()).value.backward();
    EXPECT_TRUE(close(head.weight.grad(), {.031209, .031209, -.031209, -.031209}, 5e-3));
  });
}

TEST_P(LossCase, MixtureDoesNotUnderflow) {
  each_way(device, [&](Trial& t) {
    const Loss loss = distill(t.student({0, 1, -200}, {1, 3}), floats({1, 0, -200}, {1, 3}),
                              t.options({.divergence = Divergence::jsd}));
    EXPECT_TRUE(t.gives(loss, .110944, {-.098306, .098306, 0}));
  });
}

TEST_P(LossCase, ConfidentRowKeepsItsGradient) {
  each_way(device, [&](Trial& t) {
    const Loss loss = cross_entropy(t.student({7, 0}, {1, 2}, DType::bf16), ids({0}), t.options());
    EXPECT_TRUE(t.gives(loss, .000911466, {-.000911, .000911}, 5e-3));
  });
}

TEST_P(LossCase, LossScalingReachesF16Gradients) {
  each_way(device, [&](Trial& t) {
    const Tensor x = zeros({151936, 1}, DType::f16, device).requires_grad_();
    const Student student = t.is_head() ? Student(Head{ones({1, 1}, DType::f16, device), x})
                                        : Student(transpose(x, 0, 1));
    const Loss loss =
        cross_entropy(student, ids({0}), t.options({.divisor = 8192}, Reduction::mean));
    (loss.value * 65536).backward();
    EXPECT_TRUE(close(narrow(x.grad(), 0, 1, 151935), Values(151935, 5.27e-5), 3e-3));
  });
}

TEST_P(LossCase, LogitsMayBeUsedTwice) {
  each_way(device, [&](Trial& t) {
    const Loss loss = cross_entropy(t.student({0, 0}, {1, 2}), ids({0}), t.options());
    EXPECT_TRUE(t.gives({loss.value + sum(t.input() * t.input())}, ln2, {-.5, .5}));
    EXPECT_EQ(values(t.input()), (Values{0, 0}));
  });
}

TEST_P(LossCase, EachRowTakesItsOwnUpstream) {
  each_way(device, [&](Trial& t) {
    const Loss loss =
        cross_entropy(t.student({3, 3, 1, 1}, {2, 2}), ids({0, 0}), t.options({}, Reduction::none));
    loss.value.backward(floats({0, 1}, {2}));
    EXPECT_TRUE(close(t.input().grad(), {0, 0, -.5, .5}, 1e-6));
    EXPECT_TRUE(!t.is_head() || close(t.weight().grad(), {-.5, -.5, .5, .5}, 1e-6));
  });
}

TEST_P(LossCase, NothingCountedGivesZero) {
  each_way(device, [&](Trial& t) {
    const Loss loss = cross_entropy(t.student({1, 2, 3, 4}, {2, 2}), ids({-100, -100}),
                                    t.options({}, Reduction::mean));
    EXPECT_TRUE(t.gives(loss, 0, {0, 0, 0, 0}));
    EXPECT_EQ(loss.count.item<int>(), 0);
    EXPECT_TRUE(!t.is_head() || close(t.weight().grad(), {0, 0, 0, 0}, 0));
  });
}

TEST_P(LossCase, PaddedColumnIsHarmless) {
  each_way(device, [&](Trial& t) {
    for (const Divergence divergence : divergences) {
      const Loss loss = distill(t.student({0, 0, -inf}, {1, 3}), floats({0, 0, -inf}, {1, 3}),
                                t.options({.divergence = divergence}));
      EXPECT_TRUE(t.gives(loss, divergence == Divergence::cross_entropy ? ln2 : 0, {0, 0, 0}));
    }
  });
}

TEST_P(LossCase, GarbageInASkippedRowChangesNothing) {
  each_way(device, [&](Trial& t) {
    for (const double junk : {-inf, not_a_number}) {
      const Loss loss =
          distill(t.student({0, 0, junk, junk}, {2, 2}), floats({0, 0, junk, junk}, {2, 2}),
                  t.options({.labels = ids({0, -100}), .hard_weight = 1}));
      EXPECT_TRUE(t.gives(loss, ln2, {-.5, .5, 0, 0}));
      EXPECT_TRUE(!t.is_head() || close(t.weight().grad(), {0, 0, 0, 0}, 0));
    }
  });
}

TEST_P(LossCase, TilePaddingDoesNotCount) {
  each_way(device, [&](Trial& t) {
    EXPECT_TRUE(t.gives(cross_entropy(t.student({-20, -20, -20}, {1, 3}), ids({0}), t.options()),
                        1.098612));
  });
}

TEST_P(LossCase, Softcap) {
  each_way(device, [&](Trial& t) {
    Student student = t.student({60, 0}, {1, 2});
    if (t.is_head()) std::get<Head>(student).softcap = 30;
    if (!t.is_head()) student = 30 * tanh(t.input() / 30);
    EXPECT_TRUE(t.gives(cross_entropy(student, ids({1}), t.options()), 28.920827, {.070651, -1}));
  });
}

TEST_P(LossCase, BetaIsTheTeachersShare) {
  each_way(device, [&](Trial& t) {
    for (const auto& [beta, expected] :
         {std::pair{.1, .033603}, {.9, .043074}, {0, .368064}, {1, .510826}}) {
      const Loss loss = distill(t.student({0, 0}, {1, 2}), Probs{floats({.9, .1}, {1, 2})},
                                t.options({.divergence = Divergence::jsd, .beta = beta}));
      EXPECT_TRUE(t.gives(loss, expected));
    }
  });
}

TEST_P(LossCase, Tails) {
  each_way(device, [&](Trial& t) {
    const auto loss = [&](Tail tail, Divergence divergence = Divergence::forward_kl) {
      return distill(t.student(logs({.7, .2, .05, .05}), {1, 4}),
                     TopK{ids({0, 1}, {1, 2}), floats(logs({.5, .3}), {1, 2}), tail},
                     t.options({.divergence = divergence}));
    };
    EXPECT_TRUE(t.gives(loss(Tail::bucket), .092033, {.2, -.1, -.05, -.05}));
    EXPECT_TRUE(t.gives(loss(Tail::drop), -.046597, {.06, -.14, .04, .04}));
    EXPECT_TRUE(t.gives(loss(Tail::renormalize_teacher), .164898));
    EXPECT_TRUE(t.gives(loss(Tail::renormalize_both), .059537));
    EXPECT_TRUE(t.gives(loss(Tail::drop, Divergence::cross_entropy), .661169));
  });
}

TEST_P(LossCase, ReverseKlOnATop1) {
  each_way(device, [&](Trial& t) {
    const Loss loss = distill(t.student(logs({.6, .4}), {1, 2}),
                              TopK{ids({0}, {1, 1}), floats(logs({.9}), {1, 1})},
                              t.options({.divergence = Divergence::reverse_kl}));
    EXPECT_TRUE(t.gives(loss, .311239));
  });
}

TEST_P(LossCase, RepeatedIdsAddUp) {
  each_way(device, [&](Trial& t) {
    const TopK teacher{ids({0, 0, 1}, {1, 3}), floats(logs({.3, .3, .3}), {1, 3}), Tail::drop};
    const Loss loss = distill(t.student(logs({.5, .25, .25}), {1, 3}), teacher,
                              t.options({.divergence = Divergence::cross_entropy}));
    EXPECT_TRUE(t.gives(loss, .831777, {-.15, -.075, .225}));
  });
}

TEST_P(LossCase, MeanIsNotAMeanOfMeans) {
  each_way(device, [&](Trial& t) {
    const Loss loss =
        cross_entropy(t.student({0, 0, 0, 0, 0, 0, 0, std::log(3)}, {4, 2}), ids({0, 0, 0, 0}),
                      t.options({.chunk_rows = 3}, Reduction::mean));
    EXPECT_TRUE(t.gives(loss, .866434));
  });
}

TEST_P(LossCase, HeadsPaddedDifferently) {
  each_way(device, [&](Trial& t) {
    const Tensor teacher = floats({0, 0, 5}, {1, 3});
    EXPECT_TRUE(t.gives(distill(t.student({0, 0}, {1, 2}), teacher, t.options({.vocab_size = 2})),
                        0, {0, 0}));
    EXPECT_TRUE(throws([&] { distill(t.student({0, 0}, {1, 2}), teacher, t.options()); },
                       {"vocab_size", "2", "3"}));
  });
}

TEST_P(LossCase, FarTailDoesNotUnderflow) {
  each_way(device, [&](Trial& t) {
    const Loss loss = distill(t.student({0, -200, -200}, {1, 3}),
                              TopK{ids({0}, {1, 1}), floats({-ln2}, {1, 1})}, t.options());
    EXPECT_TRUE(t.gives(loss, 100 - 1.5 * ln2, {.5, -.25, -.25}));
  });
}

TEST_P(LossCase, InfiniteDivergenceIsInfinite) {
  each_way(device, [&](Trial& t) {
    EXPECT_TRUE(t.gives(
        distill(t.student({0, -inf}, {1, 2}), floats({0, -200}, {1, 2}), t.options()), inf));
    EXPECT_TRUE(t.gives(cross_entropy(t.student({0, -inf}, {1, 2}), ids({1}), t.options()), inf));
    LossOptions reverse = t.options({.divergence = Divergence::reverse_kl});
    EXPECT_TRUE(
        t.gives(distill(t.student({0, -200}, {1, 2}), floats({0, -inf}, {1, 2}), reverse), inf));
    // A term of weight 0 is not evaluated.
    reverse.labels = ids({0});
    std::swap(reverse.soft_weight, reverse.hard_weight);
    EXPECT_TRUE(t.gives(distill(t.student({0, 0}, {1, 2}), floats({0, -inf}, {1, 2}), reverse), ln2,
                        {-.5, .5}));
  });
}

TEST_P(LossCase, NanInACountedRowShows) {
  each_way(device, [&](Trial& t) {
    const Values clean{0, 1, 2}, spoilt{0, 1, not_a_number};
    const auto shows = [&](const Values& z, const Teacher& teacher, Divergence divergence) {
      return t.gives(distill(t.student(z, {1, 3}), teacher, t.options({.divergence = divergence})),
                     not_a_number);
    };
    EXPECT_TRUE(
        t.gives(cross_entropy(t.student(spoilt, {1, 3}), ids({0}), t.options()), not_a_number));
    for (const Divergence d : divergences) {
      SCOPED_TRACE(to_string(d));
      EXPECT_TRUE(shows(spoilt, Probs{floats({1, 0, 0}, {1, 3})}, d));
      EXPECT_TRUE(shows({0, 1, -inf}, Probs{floats(spoilt, {1, 3})}, d));
      EXPECT_TRUE(shows(clean, Probs{floats({-1, -2, -3}, {1, 3})}, d));
      EXPECT_TRUE(allows(d, Tail::drop) || shows(clean, Probs{floats({0, 0, 0}, {1, 3})}, d));
      EXPECT_TRUE(shows({0, 1, -inf}, floats(spoilt, {1, 3}), d));
      for (const Tail tail : tails) {
        if (!allows(d, tail)) continue;
        SCOPED_TRACE(to_string(tail));
        EXPECT_TRUE(shows(spoilt, TopK{ids({0}, {1, 1}), floats({-1}, {1, 1}), tail}, d));
        EXPECT_TRUE(shows(clean, TopK{ids({0}, {1, 1}), floats({not_a_number}, {1, 1}), tail}, d));
      }
      EXPECT_TRUE(shows(
          clean,
          TopK{ids({0}, {1, 1}), floats({-1}, {1, 1}), Tail::bucket, floats({not_a_number}, {1})},
          d));
    }
  });
}

}  // namespace
}  // namespace fusel::test
