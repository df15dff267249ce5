#include "support.h"

namespace fusel::test {
namespace {

struct Net : nn::Module {
  nn::Embedding embed{50, 16};
  nn::LayerNorm first{16};
  nn::Linear mix{16, 16};
  nn::RMSNorm last{16};
  Tensor tied;

  Net() : tied(register_parameter("tied", embed.weight)) {
    register_module("embed", embed);
    register_module("first", first);
    register_module("mix", mix);
    register_module("last", last);
  }
  Head head(const Tensor& tokens) const {
    return embed.head(last(silu(mix(first(embed(tokens))))));
  }
  using Module::register_module;
};

ON_EACH_DEVICE(Nn);

TEST_P(Nn, ModuleNamesAndMovesItsParameters) {
  Net net;
  std::string names;
  for (const auto& [name, parameter] : net.named_parameters()) names += name + " ";
  EXPECT_EQ(names, "tied first.weight first.bias mix.weight mix.bias last.weight ");
  EXPECT_TRUE(throws([&] { net.register_module("mix", net.mix); }, {"mix", "already"}));
  net.first.bias.requires_grad_(false);
  net.to(DType::bf16);
  net.to(device);
  EXPECT_EQ(net.embed.weight.dtype(), DType::bf16);
  EXPECT_EQ(net.mix.bias.device(), device);
  EXPECT_EQ(net.tied.data_ptr(), net.embed.weight.data_ptr());
  EXPECT_TRUE(net.mix.weight.is_leaf() && net.mix.weight.requires_grad());
  EXPECT_FALSE(net.first.bias.requires_grad());
}

struct Untied : nn::Module {
  nn::Embedding embed{5, 3};
  nn::Linear out{3, 5, false};
  Tensor scale = register_parameter("scale", ones({}));

  Untied() {
    register_module("embed", embed);
    register_module("out", out);
  }
  void backward() const { sum(out(embed(arange(5))) * scale).backward(); }
};

TEST(Module, LayersFollowAssignmentsToTheirMembers) {
  Untied model;
  model.out.weight = model.embed.weight;
  EXPECT_EQ(model.parameters().size(), 2);
  model.out.weight = full({5, 3}, 2).requires_grad_();
  model.out.bias = zeros({5}).requires_grad_();
  EXPECT_EQ(values(model.state_dict().at("out.weight")), Values(15, 2));
  nn::SGD sgd(model.parameters(), {.lr = 1});
  model.backward();
  sgd.step();
  EXPECT_EQ(values(model.out.bias), Values(5, -5));
}

TEST(Module, ParameterThatIsReplacedBehindAnOptimizerIsAnError) {
  const std::vector<std::function<void(Untied&)>> changes{
      [](Untied& model) { model.out.weight = randn({5, 3}).requires_grad_(); },
      [](Untied& model) { model.out.weight = model.embed.weight, model.zero_grad(); },
      [](Untied& model) { model.out.weight = randn({5, 3}).requires_grad_() * 0.02; },
      [](Untied& model) { model.out.weight = model.out.weight * 0.5; },
      [](Untied& model) { model.scale = ones({}).requires_grad_(); }};
  for (const auto& change : changes) {
    Untied model;
    nn::SGD sgd(model.parameters());
    change(model);
    const auto train = [&] {
      for (int i = 0; i < 2; ++i) model.backward(), sgd.step();
    };
    EXPECT_TRUE(throws(train, {"SGD", "assigned in place of the parameter", "copy_()"}));
  }
  Untied model;
  model.scale = ones({}).requires_grad_();
  EXPECT_TRUE(throws([&] { model.state_dict(); }, {"\"scale\"", "&member"}));
}

TEST(Module, WeightMayBeComputedAnewAtEachStep) {
  Untied model;
  const Tensor base = model.out.weight;
  const Values before = values(base);
  nn::SGD sgd(model.parameters());
  for (int i = 0; i < 3; ++i) {
    model.out.weight = base * 2;
    model.zero_grad();
    model.backward();
    sgd.step();
  }
  EXPECT_NE(values(base), before);
}

TEST(Optimizer, GroupHasItsOwnWeightDecay) {
  const Tensor a = leaf(ones({})), b = leaf(ones({}));
  nn::AdamW adam({a}, {.lr = 0.5, .weight_decay = 0.5});
  adam.add_param_group({.params = {b}, .weight_decay = 0});
  EXPECT_TRUE(throws([&] { adam.add_param_group({{b}}); }, {"twice"}));
  sum(0 * (a + b)).backward();
  adam.step();
  EXPECT_EQ(values(stack({a, b})), (Values{0.75, 1}));
}

TEST(Optimizer, StateGoesByNameInAnyOrder) {
  const Tensor a = leaf(ones({2})), b = leaf(ones({3}));
  const nn::NamedTensors first{{"a", a}}, second{{"b", b}};
  nn::AdamW one(first), other(second);
  one.add_param_group({.params = second, .weight_decay = 0});
  other.add_param_group({.params = first});
  sum(b).backward();
  one.step();
  other.load_state_dict(one.state_dict());
  EXPECT_TRUE(close(other.state_dict().at("b.moment1"), Values(3, 0.1), 1e-6));
  EXPECT_EQ(other.state_dict().at("a.steps").item<double>(), 0);
  const nn::NamedTensors namesake{{"a", leaf(ones({}))}};
  EXPECT_TRUE(throws([&] { one.add_param_group({namesake}); }, {"parameter a", "twice"}));
}

TEST_P(Nn, OptimizersMatchTheirFormulas) {
  const Tensor a = leaf(normal({37}, 1, DType::f64)), b = leaf(a);
  nn::SGD sgd({a}, {.lr = 0.1, .momentum = 0.9, .weight_decay = 0.01});
  nn::AdamW adam({b}, {.lr = 0.1, .beta1 = 0.8, .beta2 = 0.95, .eps = 1e-3, .weight_decay = 0.2});
  Values x = values(a), y = x, velocity(37), m(37), v(37);
  for (int step = 1; step <= 4; ++step) {
    a.set_grad(normal({37}, 1, DType::f64));
    b.set_grad(a.grad());
    sgd.step();
    adam.step();
    for (int i = 0; const double g : values(a.grad())) {
      velocity[i] = 0.9 * velocity[i] + g + 0.01 * x[i];
      x[i] -= 0.1 * velocity[i];
      m[i] = 0.8 * m[i] + 0.2 * g;
      v[i] = 0.95 * v[i] + 0.05 * g * g;
      y[i] = y[i] * (1 - 0.1 * 0.2) - 0.1 * m[i] / (1 - std::pow(0.8, step)) /
                                          (std::sqrt(v[i] / (1 - std::pow(0.95, step))) + 1e-3);
      ++i;
    }
  }
  EXPECT_TRUE(close(a, x, 0, 1e-13));
  EXPECT_TRUE(close(b, y, 0, 1e-13));
}

TEST_P(Nn, MasterWeightsAddUpSmallStepsAndFollowWrites) {
  for (const DType dtype : {DType::bf16, DType::f16}) {
    const Tensor p = leaf(ones({19}, dtype, device));
    nn::AdamW adam({p}, {.lr = 1e-4, .weight_decay = 0});  // under half a step of either dtype
    p.set_grad(ones_like(p));
    for (int step = 0; step < 500; ++step) adam.step();
    EXPECT_TRUE(close(p, Values(19, 0.95), 4e-3));
    p.detach().fill_(8);
    adam.step();
    EXPECT_EQ(values(p), Values(19, 8));
  }
}

TEST_P(Nn, ClippingScalesAllGradientsTogether) {
  const Tensors parameters{leaf(normal({1})), leaf(normal({100000}, 1, DType::bf16)),
                           leaf(normal({2}))};
  parameters[0].set_grad(full_like(parameters[0], 300));
  parameters[1].set_grad(ones_like(parameters[1]));
  const double norm = std::sqrt(190000);
  EXPECT_TRUE(close(nn::clip_grad_norm_(parameters, 1000), {norm}, 1e-6));
  EXPECT_EQ(parameters[0].grad().item<double>(), 300);
  nn::clip_grad_norm_(parameters, norm / 2);
  EXPECT_TRUE(close(parameters[0].grad(), {150}, 1e-6));
  EXPECT_TRUE(close(parameters[1].grad(), Values(100000, 0.5), 0));
}

TEST_P(Nn, OptimizerRefusesMistakes) {
  const Tensor p = leaf(normal({2}));
  EXPECT_TRUE(throws([&] { nn::SGD({p * 2}); }, {"SGD", "leaf"}));
  EXPECT_TRUE(throws([&] { nn::AdamW({p, p}); }, {"twice"}));
  EXPECT_TRUE(throws([&] { nn::AdamW({p}, {.beta2 = 1}); }, {"beta2", "1"}));
  EXPECT_TRUE(throws([&] { nn::AdamW({p}).set_lr(-1); }, {"lr", "-1"}));
  nn::SGD sgd({p});
  const Tensor loss = sum(p * p);
  loss.backward({.retain_graph = true});
  sgd.step();
  EXPECT_TRUE(throws([&] { loss.backward(); }, {"in place"}));
}

TEST_P(Nn, TrainingLearnsAndAWarmStepAllocatesNothing) {
  Net net;
  net.to(DType::bf16);
  net.to(device);
  nn::AdamW adam(net.parameters(), {.lr = 0.02});
  const Tensor tokens = arange(50, DType::i64, device);
  const auto step = [&] {
    adam.zero_grad();
    const Loss loss = cross_entropy(net.head(tokens), tokens, {.shift = true});
    loss.value.backward();
    nn::clip_grad_norm_(net.parameters(), 1);
    adam.step();
    return loss.value.item<double>();
  };
  EXPECT_GT(step(), 3);
  const MemoryStats cold = memory_stats(device);
  step();
  const MemoryStats warm = memory_stats(device);
  for (int i = 0; i < 100; ++i) step();
  EXPECT_LT(step(), 0.1);
  if (warm.upstream_allocations - cold.upstream_allocations ==
      warm.allocations - cold.allocations) {
    GTEST_SKIP() << "the cache is off";
  }
  EXPECT_EQ(memory_stats(device).upstream_allocations, warm.upstream_allocations);
}

}  // namespace
}  // namespace fusel::test
