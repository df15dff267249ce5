#include "reference.h"

#include <fmt/core.h>

namespace fusel::test {
namespace {

Tensor draw(const Input& input, DType dtype) {
  switch (input.draw) {
    case Draw::normal: return randn(input.shape, dtype).requires_grad_();
    case Draw::positive: return (rand(input.shape, dtype) + 0.5).requires_grad_();
    case Draw::whole: return randint(-2, 3, input.shape, dtype);
    case Draw::index:
      return randint(0, input.limit, input.shape, dtype == DType::f32 ? DType::i32 : DType::i64);
    case Draw::mask: return rand(input.shape) < 0.5;
    default: return topk(rand({input.shape[0], input.limit}), input.shape[1]).indices;
  }
}

Tensors draw(const OpCase& op, DType dtype) {
  Tensors inputs;
  for (const Input& input : op.inputs) inputs.push_back(draw(input, dtype));
  return inputs;
}

/// Fresh leaves; strided unless `way` is -1.
Tensors place(Tensors inputs, Device device, int way) {
  for (Tensor& x : inputs) {
    const Tensor moved = x.detach().to(device).clone();
    x = (way < 0 ? moved : strided(moved, way)).requires_grad_(x.requires_grad());
  }
  return inputs;
}

/// Within a few roundings of each element, or of the typical one.
testing::AssertionResult agrees(const Tensor& actual, const Values& expected, DType dtype) {
  const double tolerance = std::array{1e-13, 3e-6, 8e-3, 1e-3}.at(static_cast<std::size_t>(dtype));
  return close(actual, expected, tolerance,
               tolerance * std::max(1.0, norm(expected) / std::sqrt(expected.size() + 1)));
}

void each_case(const std::function<void(const OpCase&, DType)>& body) {
  for (const auto& [rows, cols] : {std::pair{1, 1}, {3, 8}, {0, 5}, {4, 0}, {35, 19}, {2, 1031}}) {
    for (const OpCase& op : op_cases(rows, cols)) {
      for (const DType dtype : float_dtypes) {
        SCOPED_TRACE(fmt::format("{}, {} × {}, {}", op.name, rows, cols, to_string(dtype)));
        body(op, dtype);
      }
    }
  }
}

ON_EACH_DEVICE(Ops);

TEST_P(Ops, MatchPlainLoopsInAnyLayout) {
  each_case([&](const OpCase& op, DType dtype) {
    const Tensors inputs = draw(op, dtype);
    Arrays arrays;
    for (const Tensor& x : inputs)
      arrays.push_back({{x.shape().begin(), x.shape().end()}, values(x)});
    const Array expected = op.expected(arrays);
    for (int way = -1; way < 4; ++way) {
      const Tensor y = op.op(place(inputs, device, way));
      EXPECT_EQ(y.shape(), Shape(expected.shape));
      EXPECT_TRUE(agrees(y, expected.data, dtype)) << "layout " << way;
    }
  });
}

TEST_P(Ops, PassGradcheck) {
  for (const OpCase& op : op_cases(2, 3)) {
    if (op.smooth) {
      EXPECT_TRUE(gradcheck(op.op, place(draw(op, DType::f64), device, -1))) << op.name;
    }
  }
}

// Gradcheck covers contiguous f64 on small sizes. This ties every other dtype, layout, size and
// device to the CPU's f64.
TEST_P(Ops, GradientsMatchThoseOfTheCpuInF64) {
  int way = 0;
  each_case([&](const OpCase& op, DType dtype) {
    if (!op.smooth) return;
    const Tensors actual = place(draw(op, dtype), device, way++ % 5 - 1);
    Tensors exact = place(actual, Device::cpu(), -1);
    for (Tensor& x : exact) x = x.requires_grad() ? leaf(x.to(DType::f64)) : x;
    const Tensor y = op.op(actual), upstream = randn(y.shape(), dtype);
    y.backward(strided(upstream.to(y.device()), way % 4));
    op.op(exact).backward(upstream);
    for (std::size_t i = 0; i < actual.size(); ++i) {
      if (!actual[i].requires_grad()) continue;
      ASSERT_EQ(actual[i].grad().dtype(), dtype);
      const Values expected = values(exact[i].grad());
      const double tolerance =
          std::array{1e-12, 1e-5, 2e-2, 3e-3}.at(static_cast<std::size_t>(dtype));
      const double terms = norm(values(upstream)) / 4;  // for a gradient that cancels
      EXPECT_LE(distance(values(actual[i].grad()), expected),
                tolerance * std::max(norm(expected), terms))
          << "input " << i;
    }
  });
}

TEST_P(Ops, LongReductionsAccumulateInF32) {
  const Tensor x = full({3, 200001}, 0.125, DType::bf16, device);
  EXPECT_TRUE(close(sum(x), {75000.375}, 4e-3));
  EXPECT_TRUE(close(mean(transpose(x, 0, 1), 0), Values(3, 0.125), 0));
  EXPECT_EQ(sum(x > 0).item<std::int64_t>(), 600003);
  const Tensor y = rand({2100, 40}, DType::f32, device);
  EXPECT_TRUE(close(sum(y, 0), values(sum(transpose(y.to(DType::f64), 0, 1), 1)), 1e-6));
}

TEST_P(Ops, TopkOfLongRowsWithTies) {
  for (const DType dtype : {DType::f32, DType::bf16, DType::i64}) {
    const Tensor x = normal({70001}, 30).to(dtype);
    Ids order = arange(70001).to_vector<std::int64_t>();
    std::ranges::stable_sort(order, std::greater{}, [all = values(x)](auto i) { return all[i]; });
    for (const int k : {0, 1, 64, 1500}) {
      EXPECT_EQ(topk(x, k).indices.to_vector<std::int64_t>(),
                Ids(order.begin(), order.begin() + k));
    }
  }
}

TEST_P(Ops, ProductsKeepTheirPrecision) {
  const Tensor x = normal({400, 300}), w = normal({500, 300});
  const auto exact = [](const Tensor& a, const Tensor& b) {
    return values(linear(a.to(DType::f64), b.to(DType::f64)));
  };
  EXPECT_LT(relative_error(linear(x, w), exact(x, w)), 1e-6);  // TF32 would give 3e-4
  const Tensor a = x.to(DType::bf16), b = w.to(DType::bf16);
  EXPECT_LT(relative_error(linear(a, b, {}, DType::f32), exact(a, b)), 1e-6);
  EXPECT_TRUE(close(select(linear(x, w), 0, 399), values(sum(w * select(x, 0, 399), 1)), 0, 1e-4));
}

TEST_P(Ops, SpecialValues) {
  const Tensor x = floats({-inf, -200, 0, 200, inf, not_a_number}, {6});
  EXPECT_TRUE(close(exp(x), {0, 0, 1, inf, inf, not_a_number}, 0));
  EXPECT_TRUE(
      close(log(x), {not_a_number, not_a_number, -inf, std::log(200), inf, not_a_number}, 2e-7));
  EXPECT_TRUE(close(log(floats({1e-42}, {})), {std::log(double{1e-42F})}, 2e-7));
  EXPECT_TRUE(close(tanh(x), {-1, -1, 0, 1, 1, not_a_number}, 0));
  EXPECT_TRUE(close(relu(x), {0, 0, 0, 200, inf, not_a_number}, 0));
  EXPECT_TRUE(close(logaddexp(x, -inf), values(x), 0));
  EXPECT_EQ(argmax(x).item<int>(), 5);
  EXPECT_EQ(values(topk(x, 2).indices), (Values{5, 4}));
  const Tensor none = leaf(floats({-inf, -inf}, {2}));
  const Tensor lse = logsumexp(none, 0);
  lse.backward();
  EXPECT_EQ(lse.item<double>(), -inf);
  EXPECT_EQ(values(none.grad()), (Values{0, 0}));
}

TEST_P(Ops, PromoteAsPyTorchDoes) {
  const auto of = [&](DType dtype, const Shape& shape = {2}) { return ones(shape, dtype, device); };
  EXPECT_EQ((of(DType::bf16) * 0.5).dtype(), DType::bf16);
  EXPECT_EQ((of(DType::bf16) + of(DType::f16)).dtype(), DType::f32);
  EXPECT_EQ((of(DType::bf16) + of(DType::f64, {})).dtype(), DType::bf16);
  EXPECT_EQ((of(DType::i64) + of(DType::f16)).dtype(), DType::f16);
  EXPECT_EQ((of(DType::i32) * 2).dtype(), DType::i32);
  EXPECT_EQ((of(DType::i32) * 0.5).dtype(), DType::f32);
  EXPECT_EQ(values(of(DType::i64) / 2), (Values{0.5, 0.5}));
  EXPECT_EQ((ids({1LL << 60}) + 1).item<std::int64_t>(), (1LL << 60) + 1);
}

TEST_P(Ops, NumbersCompareInTheTensorsDtype) {
  for (const DType dtype : float_dtypes) {
    const Tensor x = floats({0.1}, {1}, dtype);
    EXPECT_EQ(values(cat({x == 0.1, 0.1 == x, x >= 0.1, x <= 0.1, x > 0.1, x < 0.1})),
              (Values{1, 1, 1, 1, 0, 0}))
        << dtype;
  }
}

TEST_P(Ops, BadIndexThrowsAndLeavesTheDeviceUsable) {
  const Tensor x = normal({8, 4}), bad = ids({1, 4}, {1, 2});
  EXPECT_TRUE(throws([&] { gather(x, 1, bad); }, {"gather", "index 4 ", "[0, 4)"}));
  EXPECT_TRUE(throws([&] { scatter(x, 1, -bad, 0); }, {"scatter", "index -"}));
  EXPECT_TRUE(throws([&] { scatter_add(x, 1, bad, 1); }, {"scatter_add", "index 4 "}));
  EXPECT_TRUE(throws([&] { embedding(x, ids({800})); }, {"embedding", "800", "[0, 8)"}));
  EXPECT_EQ(values(embedding(x, arange(8, DType::i64, device))), values(x));
}

// Thousands of values land on each element, so any other order would change the bits.
TEST_P(Ops, DeterministicScattersGiveTheBitsOfTheCpu) {
  const auto results = [](const Tensor& values, int dim, const Tensor& index) {
    const Tensor x = leaf(zeros(values.shape().with(dim, 3), values.dtype(), values.device()));
    const auto gradient = [&](const Tensor& y) { return grad(y, {x}, {.grad_output = values})[0]; };
    Tensor listed = index;
    for (int d = 2; d >= 0; --d) listed = d == dim ? listed : select(listed, d, 0);
    return test::values(
        stack({scatter_add(x, dim, index, values), scatter(x, dim, index, values),
               gradient(gather(x, dim, index)), gradient(index_select(x, dim, listed))}));
  };
  for (int dim = 0; dim < 3; ++dim) {
    const Shape shape = Shape{2, 5, 3}.with(dim, 9001);
    const Tensor values = randn(shape), index = randint(0, 3, shape);
    const Values expected = results(values, dim, index);
    set_deterministic(true);
    EXPECT_TRUE(results(strided(values.to(device), dim), dim, index.to(device)) == expected) << dim;
    set_deterministic(false);
  }
}

TEST_P(Ops, PaddingRowIsReadButGetsNoGradient) {
  for (const std::int64_t padding_idx : {1, -2}) {
    const Tensor table = leaf(floats({1, 2, 3}, {3, 1})),
                 rows = embedding(table, ids({1, 2, 1}), padding_idx);
    sum(rows).backward();
    EXPECT_EQ(values(rows), (Values{2, 3, 2}));
    EXPECT_EQ(values(table.grad()), (Values{0, 0, 1}));
    EXPECT_TRUE(throws([&] { embedding(table, ids({1}), 3); }, {"padding_idx is 3"}));
  }
}

TEST(OpErrors, NameTheOpAndTheValues) {
  const Tensor x = zeros({8, 4});
  EXPECT_TRUE(throws([&] { gather(x, 1, zeros({9, 1}, DType::i64)); },
                     {"gather: index has 9 rows but input has 8"}));
  EXPECT_TRUE(throws([&] { gather(x, 1, x); }, {"gather", "f32"}));
  EXPECT_TRUE(throws([&] { x + zeros({3}); }, {"add", "[8, 4]", "[3]"}));
  EXPECT_TRUE(throws([&] { x* Tensor{}; }, {"mul", "undefined"}));
  EXPECT_TRUE(throws([&] { where(x, x, x); }, {"where", "boolean"}));
  EXPECT_TRUE(throws([&] { matmul(x, x); }, {"matmul", "[8, 4]"}));
  EXPECT_TRUE(throws([&] { linear(x, x.to(DType::bf16)); }, {"linear", "f32", "bf16"}));
  EXPECT_TRUE(throws([&] { softmax(x, 2); }, {"softmax", "dimension 2"}));
  EXPECT_TRUE(throws([&] { exp(arange(3)); }, {"exp", "i64"}));
  EXPECT_TRUE(throws([&] { topk(x, 5); }, {"topk", "5", "4"}));
  EXPECT_TRUE(throws([&] { max(zeros({0})); }, {"max", "empty"}));
  EXPECT_TRUE(throws([&] { cat({x, zeros({8, 3})}); }, {"cat", "[8, 3]"}));
  EXPECT_TRUE(throws([&] { reshape(x, {5, -1}); }, {"reshape", "32"}));
  EXPECT_TRUE(throws([&] { view(transpose(x, 0, 1), {32}); }, {"view", "reshape()"}));
  EXPECT_TRUE(throws([&] { narrow(x, 0, 6, 3); }, {"narrow", "[8, 4]"}));
  EXPECT_TRUE(throws([&] { permute(x, {0, 0}); }, {"permute", "[0, 0]"}));
  EXPECT_TRUE(throws([&] { expand(x, {8, 5}); }, {"expand", "[8, 5]"}));
}

}  // namespace
}  // namespace fusel::test
