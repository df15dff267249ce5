// What a training loop reaches for beside the losses: sampling, modes, buffers and groups.

#include "support.h"

namespace fusel::test {
namespace {

ON_EACH_DEVICE(Loop);

TEST_P(Loop, DropoutKeepsTheMeanAndItsMaskInBackward) {
  const Tensor x = leaf(ones({20000}, DType::f32, device)), y = dropout(x, 0.2);
  EXPECT_NEAR(sum(y == 0).item<double>(), 4000, 250);
  EXPECT_EQ(max(y).item<double>(), 1.25);
  EXPECT_EQ(values(grad(sum(y), {x})[0]), values(y));
  EXPECT_EQ(sum(dropout(x, 1)).item<double>(), 0);
  EXPECT_EQ(values(dropout(x, 0.9, false)), values(x));
  EXPECT_TRUE(throws([&] { dropout(x, 1.5); }, {"dropout", "1.5"}));
}

TEST_P(Loop, CheckpointDrawsTheSameAgainAndLeavesTheGeneratorAlone) {
  const Tensor x = leaf(normal({500}));
  const auto f = [](const Tensors& in) { return dropout(exp(dropout(in[0]))); };
  const Tensor state = get_rng_state();
  std::vector<Values> found;
  for (const bool again : {false, true}) {
    set_rng_state(state);
    const Tensor y = again ? checkpoint(f, {x}) : f({x}), between = rand({3});
    found.push_back(values(cat({grad(sum(y), {x})[0].to(Device::cpu()), between, rand({3})})));
  }
  EXPECT_EQ(found[0], found[1]);
  EXPECT_TRUE(throws([] { set_rng_state(ones({})); }, {"i64"}));
}

TEST_P(Loop, MultinomialFollowsItsWeights) {
  constexpr int draws = 20000;
  const Values weights{0, 4, 0, 1, 3, 0};
  const Tensor row = floats(weights, {6}), pairs = multinomial(expand(row, {draws, 6}), 2);
  for (const Tensor& drawn : {multinomial(row, draws, true), select(pairs, 1, 0),
                              multinomial(expand(row, {2, 6}), draws / 2, true)}) {
    for (int id = 0; id < 6; ++id)
      EXPECT_NEAR(sum(drawn == id).item<double>(), draws * weights[id] / 8,
                  weights[id] > 0 ? 300 : 0);
  }
  EXPECT_EQ(sum(select(pairs, 1, 0) == select(pairs, 1, 1)).item<double>(), 0);
  EXPECT_NEAR(sum(select(pairs, 1, 1) == 3).item<double>(), draws * (0.5 / 4 + 0.375 / 5), 300);
  EXPECT_EQ(values(multinomial(floats({2}, {1}), 2, true)), (Values{0, 0}));
  EXPECT_TRUE(throws([&] { multinomial(row, 4); }, {"fewer than 4"}));
  EXPECT_TRUE(throws([&] { multinomial(row - 1, 1); }, {"not negative"}));
}

TEST_P(Loop, LongReductionsAreTakenInParts) {
  const Tensor x = zeros({2, 200001}, DType::f32, device);
  for (const std::int64_t column : {70000, 200000})
    select(x, 1, column).copy_(floats({5, -5}, {2}));
  EXPECT_EQ(values(argmax(x, 1)), (Values{70000, 0}));
  EXPECT_EQ(values(min(x, 1).indices), (Values{0, 70000}));
  EXPECT_EQ(norm(x).item<double>(), 10);
  EXPECT_EQ(norm(x, inf).item<double>(), 5);
  EXPECT_EQ(values(cumsum(select(x, 0, 0) > -1, 0) - 1), values(arange(200001)));
  select(x, 1, 199999).fill_(not_a_number);
  EXPECT_TRUE(std::isnan(min(x).item<double>()));
}

TEST_P(Loop, ZerosHaveFiniteGradients) {
  const Tensor x = leaf(floats({0, 0, 3, 4}, {2, 2}));
  EXPECT_TRUE(close(grad(sum(norm(x, 2, 1)), {x})[0], {0, 0, 0.6, 0.8}, 1e-6));
  EXPECT_EQ(values(grad(norm(x, 1), {x})[0]), (Values{0, 0, 1, 1}));
  EXPECT_EQ(values(grad(sum(pow(x, 0)), {x})[0]), Values(4, 0));
  const Tensor cosine = cosine_similarity(x, floats({0, 0, 4, 3}, {2, 2}));
  EXPECT_TRUE(close(cosine, {0, 0.96}, 1e-6));
  EXPECT_TRUE(close(grad(sum(cosine), {x})[0], {0, 0, 0.0448, -0.0336}, 1e-5));
  EXPECT_TRUE(close(grad(sum(cosine_similarity(x, floats({0, 2}, {2}))), {x})[0],
                    {0, 1e8, -0.096, 0.072}, 1e-5));
  EXPECT_EQ(mse_loss(x, x * 2).item<double>(), 6.25);
}

TEST_P(Loop, AllcloseKnowsInfinitiesAndNans) {
  const Tensor x = floats({1, inf, not_a_number}, {3}), two = narrow(x, 0, 0, 2);
  EXPECT_TRUE(allclose(two, two * (1 + 1e-6)));
  EXPECT_FALSE(allclose(two, two * (1 + 1e-4)));
  EXPECT_FALSE(allclose(ones_like(two), two, 1));
  EXPECT_FALSE(allclose(x, x));
  EXPECT_TRUE(allclose(x, x, 0, 0, true));
}

TEST_P(Loop, AssignmentsWriteInPlaceUnlessTheyHaveAHistory) {
  Tensor w = leaf(floats({2, 4}, {2})), total = zeros({2}, DType::f32, device);
  const Tensor same = total, parameter = w;
  total += 3;
  select(total, 0, 1) /= 2;
  EXPECT_EQ(values(same), (Values{3, 1.5}));
  total *= w;
  EXPECT_EQ(values(grad(sum(total), {w})[0]), (Values{3, 1.5}));
  EXPECT_TRUE(throws([&] { w -= 1; }, {"leaf", "NoGrad"}));
  EXPECT_TRUE(throws([&] { total += ones({2, 2}, DType::f32, device); }, {"[2, 2]"}));
  Tensor part = narrow(same, 0, 0, 1), count = ids({1});
  EXPECT_TRUE(throws([&] { part += sum(w); }, {"part of a tensor"}));
  EXPECT_TRUE(throws([&] { narrow(same, 0, 0, 1) += sum(w); }, {"add_"}));
  EXPECT_TRUE(throws([&] { count /= 2; }, {"i64"}));
  const NoGrad no_grad;
  w -= 1;
  EXPECT_EQ(values(parameter), (Values{1, 3}));
}

struct NoisyNet : nn::Module {
  nn::ModuleList<nn::Linear> layers{2, 3, 3};
  nn::Dropout drop{0.3};
  Tensor shift = register_buffer("shift", randn({3})),
         calls = register_buffer("calls", zeros({}, DType::i64));
  Tensor unused = register_parameter("unused", ones({1}));

  NoisyNet() {
    register_module("layers", layers);
    register_module("drop", drop);
  }
  Tensor operator()(const Tensor& x) const { return layers[1](drop(tanh(layers[0](x + shift)))); }
};

TEST_P(Loop, ModulesHaveModesAndBuffers) {
  NoisyNet net, other;
  net.to(device);
  net.to(DType::f64);
  EXPECT_EQ(net.parameters().size(), 5);
  EXPECT_EQ(net.calls.device(), device);
  EXPECT_EQ(net.calls.dtype(), DType::i64);
  const Tensor x = normal({40, 3}, 1, DType::f64);
  EXPECT_NE(values(net(x)), values(net(x)));
  net.eval();
  EXPECT_EQ(values(net(x)), values(net(x)));

  StateDict state = net.state_dict();
  state["more"] = state.extract("layers.1.bias").mapped();
  EXPECT_TRUE(throws([&] { other.load_state_dict(state, true); }, {"layers.1.bias"}));
  const auto [missing, unexpected] = other.load_state_dict(state, false);
  EXPECT_EQ(missing, std::vector<std::string>{"layers.1.bias"});
  EXPECT_EQ(unexpected, std::vector<std::string>{"more"});
  EXPECT_EQ(values(other.shift), values(net.shift));
  state["shift"] = ones({4});
  EXPECT_TRUE(throws([&] { other.load_state_dict(state, false); }, {"shift", "[4]"}));
}

TEST_P(Loop, GradcheckOfAModuleNamesTheParameterAndChangesNothing) {
  NoisyNet net;
  net.to(device);
  sum(net(normal({2, 3}))).backward();
  const Values weight = values(net.layers[0].weight),
               gradient = values(net.layers[0].weight.grad());
  const Tensor x = normal({2, 3}, 1, DType::f64);
  EXPECT_TRUE(nn::gradcheck(net, [&] { return net(x); }));
  const auto wrong = [&] { return net(x) + net.layers[1].bias.detach(); };
  EXPECT_FALSE(nn::gradcheck(net, wrong, {.raise_exception = false}));
  EXPECT_TRUE(throws([&] { nn::gradcheck(net, wrong); }, {"layers.1.bias", "numeric"}));
  EXPECT_TRUE(throws([&] { nn::gradcheck(net, [&] { return x * 2; }); }, {"no parameter"}));
  EXPECT_EQ(net.shift.dtype(), DType::f32);
  EXPECT_EQ(values(net.layers[0].weight), weight);
  EXPECT_EQ(values(net.layers[0].weight.grad()), gradient);
}

TEST_P(Loop, AGroupsRateFollowsTheSchedule) {
  const Tensor a = leaf(floats({0}, {1})), b = leaf(a);
  nn::SGD sgd({a}, {.lr = 2});
  nn::AdamW adam({a}, {.lr = 2, .weight_decay = 0});
  for (double steps = 1;
       nn::Optimizer * optimizer : std::initializer_list<nn::Optimizer*>{&sgd, &adam}) {
    optimizer->add_param_group({.params = {b}, .lr = 0.5});
    optimizer->set_lr(1);
    optimizer->zero_grad();
    sum(a + b).backward();
    optimizer->step();
    EXPECT_TRUE(close(cat({a, b}), {-steps, -steps / 4}, 1e-6));
    ++steps;
  }
}

TEST_P(Loop, MapLogitsIsTheDenseLoss) {
  const Tensor labels = labels_for({2, 7}, 11), sharpness = leaf(full({}, 0.7, DType::f64, device));
  const auto of_rows = [=](const Tensor& z, std::int64_t first) {
    return -squeeze(gather(log_softmax(z * sharpness, 1), 1,
                           narrow(view(labels, {14, 1}), 0, first, z.size(0))),
                    1);
  };
  const auto wide = [&](const Shape& shape) { return leaf(normal(shape, 1, DType::f64)); };
  const Head head{wide({2, 7, 4}), wide({11, 4}), wide({11}), 0.8, 3};
  const Tensors inputs{head.hidden, head.weight, head.bias, sharpness};
  const Tensor z = 3 * tanh(0.8 * linear(head.hidden, head.weight, head.bias) / 3);
  const Tensor expected = view(of_rows(flatten(z, 0, 1), 0), {2, 7}),
               upstream = wide({2, 7}).detach();
  const Tensors wanted = grad(expected, inputs, {.grad_output = upstream});
  for (const std::int64_t chunk_rows : {1L, 4L, INT64_MAX}) {
    const Tensor found = map_logits(head, of_rows, chunk_rows);
    EXPECT_EQ(found.shape(), expected.shape());
    EXPECT_TRUE(close(found, values(expected), 1e-12));
    for (std::size_t i = 0; const Tensor& g : grad(found, inputs, {.grad_output = upstream}))
      EXPECT_TRUE(close(g, values(wanted[i++]), 1e-10, 1e-13));
  }
  EXPECT_EQ(map_logits({wide({0, 4}), head.weight}, of_rows, 4).numel(), 0);
  EXPECT_TRUE(throws([&] { map_logits(head, of_rows, 0); }, {"map_logits", "chunk_rows"}));
  EXPECT_TRUE(throws([&] { map_logits(head, [](const Tensor& x, std::int64_t) { return x; }, 4); },
                     {"result", "[4]"}));
}

TEST_P(Loop, AUsersKlOfTwoHeadsIsTheBuiltInOne) {
  const auto wide = [&](const Shape& shape) { return leaf(normal(shape, 1, DType::f64)); };
  const Tensor labels = where(arange(7, DType::i64, device) < 2, -100, labels_for({2, 7}, 9));
  const Head student{wide({2, 7, 4}), wide({11, 4}), wide({11}), 0.8, 3},
      teacher{wide({2, 7, 6}), wide({11, 6}), wide({11}), 0.5, 2};
  const Tensors inputs{student.hidden, student.weight, student.bias};
  std::int64_t rows_seen = 0;
  const auto kl = [&](const Tensor& z, const Tensor& t) {
    rows_seen += z.size(0);
    return sum(softmax(t, 1) * (log_softmax(t, 1) - log_softmax(z, 1)), 1);
  };
  for (const LossOptions& o : std::vector<LossOptions>{
           {},
           {.temperature = 2, .labels = labels, .shift = true, .divisor = 5, .chunk_rows = 3},
           {.labels = labels,
            .weights = abs(normal({2, 7})),
            .vocab_size = 9,
            .reduction = Reduction::none},
           {.weights = zeros({2, 7}, DType::f32, device)}}) {
    rows_seen = 0;
    const Tensor found = map_logits(student, teacher, kl, o),
                 upstream = wide(found.shape()).detach();
    const Loss expected = distill(student, teacher, o);
    EXPECT_EQ(rows_seen, expected.count.item<std::int64_t>());
    EXPECT_TRUE(close(found, values(expected.value), 1e-12));
    for (const Tensor& x : inputs) x.set_grad({});
    found.backward(upstream);
    for (std::size_t i = 0;
         const Tensor& g : grad(expected.value, inputs, {.grad_output = upstream}))
      EXPECT_TRUE(close(inputs[i++].grad(), values(g), 1e-10, 1e-13));
  }
  EXPECT_FALSE(teacher.hidden.grad().defined() || teacher.weight.grad().defined());
  EXPECT_TRUE(gradcheck(
      [&](const Tensors& x) {
        return map_logits({x[0], x[1], x[2], 0.8, 3}, teacher, kl, {.labels = labels});
      },
      inputs));
  EXPECT_TRUE(
      throws([&] { map_logits(student, teacher, kl, {.beta = 0.1}); }, {"map_logits", "beta"}));
}

TEST_P(Loop, MapLogitsSumsItsChunksInF32AndHoldsOneAtATime) {
  const auto of_rows = [](const Tensor& z, std::int64_t) { return logsumexp(z, 1); };
  const Head head{leaf(normal({1200, 8}, 0.1, DType::bf16) + 1),
                  leaf(normal({512, 8}, 0.3, DType::bf16))};
  EXPECT_LT(peak_of([&] { sum(map_logits(head, of_rows, 8)).backward(); }), 1200 * 512 * 4 / 5);
  const Tensor weight = leaf(head.weight.to(DType::f64));
  const Tensor exact = sum(of_rows(linear(head.hidden.to(DType::f64), weight), 0));
  EXPECT_LT(relative_error(head.weight.grad(), values(grad(exact, {weight})[0])), 3e-3);
}

}  // namespace
}  // namespace fusel::test
