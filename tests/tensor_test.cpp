#include "support.h"

#include <thread>

namespace fusel::test {
namespace {

ON_EACH_DEVICE(TensorOnDevice);

TEST(Tensor, TakesTheVectorsDtype) {
  EXPECT_EQ(from_vector(Values{1, 2}).dtype(), DType::f64);
  EXPECT_EQ(from_vector(std::vector{1, 2}).dtype(), DType::i32);
  EXPECT_EQ(from_vector(std::vector{true, false}).to_vector<bool>(), (std::vector{true, false}));
}

TEST(Tensor, RefusesWhatCannotBe) {
  EXPECT_TRUE(throws([] { from_vector(Values{1, 2, 3}, {2, 2}); }, {"3 values", "[2, 2]"}));
  EXPECT_TRUE(throws([] { zeros({2, -1}); }, {"negative"}));
  EXPECT_TRUE(throws([] { zeros({1LL << 40, 1LL << 40}); }, {"overflows"}));
  EXPECT_TRUE(throws([] { zeros({1, 1, 1, 1, 1, 1, 1, 1, 1}); }, {"9 dimensions"}));
  EXPECT_TRUE(throws([] { zeros({2}).item<double>(); }, {"item", "[2]"}));
  EXPECT_TRUE(throws([] { Tensor{}.shape(); }, {"undefined"}));
  EXPECT_TRUE(throws([] { Device::cuda(99); }, {"Device::cuda"}));
  EXPECT_TRUE(throws([] { expand(zeros({1}), {3}).fill_(1); }, {"fill_", "expanded"}));
  EXPECT_TRUE(throws([] { zeros({2}).copy_(zeros({3, 2})); }, {"copy_", "[3, 2]"}));
  EXPECT_TRUE(throws([] { arange(2).mul_(0.5); }, {"mul_", "i64"}));
}

TEST(Tensor, FromBlobSharesMemoryAndHoldsItsOwner) {
  auto owner = std::make_shared<Values>(Values{1, 2, 3, 4});
  const std::weak_ptr<Values> watch = owner;
  Tensor x = from_blob(owner->data(), {2, 2}, DType::f64, {.strides = Shape{1, 2}, .owner = owner});
  (*owner)[1] = 9;
  owner.reset();
  EXPECT_EQ(values(x), (Values{1, 3, 9, 4}));
  x = {};
  EXPECT_TRUE(watch.expired());
}

TEST_P(TensorOnDevice, CopyBetweenEveryDtypeAndDevice) {
  const std::vector all{DType::f64, DType::f32, DType::bf16,   DType::f16,
                        DType::i64, DType::i32, DType::boolean};
  for (const DType from : all) {
    for (const DType to : all) {
      const double big = from == DType::boolean || to == DType::boolean ? 1 : -96;
      const Tensor x = transpose(floats({0, 1, -96, 1}, {2, 2}, from), 0, 1);
      EXPECT_EQ(values(x.to(to).to(Device::cpu())), (Values{0, big, 1, 1})) << from << " to " << to;
      const Tensor room = zeros({2, 2, 2}, to, device);
      select(room, 2, 1).copy_(select(x, 0, 0).to(Device::cpu()));
      EXPECT_EQ(values(room), (Values{0, 0, 0, big, 0, 0, 0, big}));
    }
  }
}

TEST_P(TensorOnDevice, RoundToNearestEven) {
  const auto rounded = [&](const Values& x, DType dtype) {
    return floats(x, {std::ssize(x)}).to(dtype);
  };
  EXPECT_TRUE(close(rounded({1 + 0x1p-8, 1 + 0x3p-8, 3.4e38, not_a_number}, DType::bf16),
                    {1, 1 + 0x1p-6, inf, not_a_number}, 0));
  EXPECT_TRUE(
      close(rounded({1 + 0x1p-11, 1 + 0x3p-11, 65519, -65520, 0x1p-25, 0x3p-25, not_a_number},
                    DType::f16),
            {1, 1 + 0x1p-9, 65504, -inf, 0, 0x1p-23, not_a_number}, 0));
  // Every finite f16 survives the trip.
  Values all;
  for (int bits = 0; bits < 0x7c00; ++bits) {
    all.push_back(
        std::ldexp(bits % 1024 + (bits < 1024 ? 0 : 1024), std::max(bits / 1024, 1) - 25));
  }
  EXPECT_TRUE(close(rounded(all, DType::f16), all, 0));
}

TEST_P(TensorOnDevice, ViewsShareTheirElements) {
  const Tensor a = floats({1, 2, 3, 4}, {2, 2});
  transpose(narrow(a, 1, 0, 1), 0, 1).mul_(10);
  EXPECT_EQ(values(a), (Values{10, 2, 30, 4}));
  a.copy_(transpose(a, 0, 1));
  EXPECT_EQ(values(a), (Values{10, 30, 2, 4}));
}

TEST_P(TensorOnDevice, RandomNumbersFollowTheSeedOnAnyDevice) {
  const auto draw = [](std::uint64_t seed, Device on) {
    manual_seed(seed);
    return values(cat({randn({50000}, DType::f32, on), rand({9}, DType::f32, on),
                       randint(-5, 5, {9}, DType::f32, on)}));
  };
  EXPECT_TRUE(close(draw(7, device), draw(7, Device::cpu()), 0, 1e-4));
  EXPECT_NE(draw(7, device), draw(8, device));
  const Tensor x = randn({200000}, DType::f32, device), u = rand({200000}, DType::bf16, device);
  EXPECT_TRUE(close(stack({mean(x), mean(x * x), mean(x * x * x * x)}), {0, 1, 3}, 0.03, 0.01));
  EXPECT_TRUE(close(mean(u), {0.5}, 0.01));
  EXPECT_LT(max(u).item<double>(), 1);
  const Tensor n = randint(3, 6, {1000}, DType::i32, device);
  EXPECT_EQ(values(stack({-max(-n), max(n)})), (Values{3, 5}));
}

TEST_P(TensorOnDevice, Print) {
  const std::string on = to_string(device);
  EXPECT_EQ(to_string(floats({1, 2.5, -3, 4}, {2, 2}).requires_grad_()),
            "tensor([[1, 2.5],\n        [-3, 4]], f32, [2, 2], " + on + ", requires_grad)");
  EXPECT_EQ(to_string(arange(1000, DType::i64, device)),
            "tensor([0, 1, 2, ..., 997, 998, 999], i64, [1000], " + on + ")");
  EXPECT_EQ(to_string(Tensor{}), "tensor(undefined)");
}

TEST_P(TensorOnDevice, MemoryIsCounted) {
  EXPECT_EQ(peak_of([&] {
              const Tensors held{empty({1000}, DType::f32, device),
                                 empty({3}, DType::bf16, device)};
            }),
            4096 + 512);
  set_memory_limit(device, 1 << 30);
  EXPECT_THROW(empty({1LL << 40}, DType::f32, device), OutOfMemory);
}

TEST_P(TensorOnDevice, StreamsOrderTheirWork) {
  const Stream main = current_stream(device), side(device);
  Tensor x = ones({1 << 22}, DType::f32, device), total;
  const Event start(main);
  side.wait(main);
  {
    const StreamGuard guard(side);
    EXPECT_EQ(current_stream(device), side);
    std::thread([&] { EXPECT_EQ(current_stream(device), main); }).join();
    total = sum(x);
    for (int i = 0; i < 20; ++i) total = total + sum(x);
    x.record_stream(side);
  }
  x = {};
  x = zeros({1 << 22}, DType::f32, device);  // must not take the memory that `side` still reads
  main.wait(side);
  const Event end(main);
  EXPECT_EQ(total.item<double>(), 21 << 22);
  EXPECT_GT(elapsed_ms(start, end), 0);
  EXPECT_TRUE(end.done());
}

}  // namespace
}  // namespace fusel::test
