// Every rank of a job runs all of these. The argument is the device, "cpu" or "cuda".

#include <fusel/fusel.h>

#include <gtest/gtest.h>

namespace {

using namespace fusel;
using Values = std::vector<double>;

const dist::Communicator* joined = nullptr;

struct Ranks : testing::Test {
  const dist::Communicator& world = *joined;
  const int rank = world.rank(), size = world.size();
  const Device device = world.device();

  Tensor tensor(const Values& values, DType dtype = DType::f64) const {
    return from_vector(values).to(dtype).to(device);
  }
};

template <class F>
std::string error_of(F f) {
  try {
    f();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

#define EXPECT_REFUSED(statement, cause) \
  EXPECT_PRED_FORMAT2(testing::IsSubstring, cause, error_of([&] { statement; }))

TEST_F(Ranks, CollectivesServeEachDtype) {
  const double n = size, ranks_sum = n * (n - 1) / 2;
  for (const DType dtype :
       {DType::f64, DType::f32, DType::bf16, DType::f16, DType::i64, DType::i32}) {
    SCOPED_TRACE(to_string(dtype));
    const Tensor own = tensor({1.0 * rank, -3}, dtype);
    EXPECT_EQ(world.all_reduce(own.clone()).to_vector<double>(), (Values{ranks_sum, -3 * n}));
    EXPECT_EQ(world.broadcast(own.clone(), size - 1).to_vector<double>(), (Values{n - 1, -3}));

    Values gathered;
    for (int r = 0; r < size; ++r) gathered.insert(gathered.end(), {1.0 * r, -3});
    const Tensor all = empty({size, 2}, dtype, device), part = empty({2}, dtype, device);
    world.all_gather(all, own);
    EXPECT_EQ(all.to_vector<double>(), gathered);
    world.reduce_scatter(part, all + rank);
    EXPECT_EQ(part.to_vector<double>(), (Values{n * rank + ranks_sum, ranks_sum - 3 * n}));
  }
  EXPECT_TRUE(world.broadcast(tensor({rank == 0 ? 1.0 : 0.0}, DType::boolean)).item<bool>());
  EXPECT_EQ(world.all_reduce(tensor({})).numel(), 0);
}

TEST_F(Ranks, BadCallsAreRefusedBeforeTheyWait) {
  const Tensor x = zeros({2, 3}, DType::f32, device);
  EXPECT_REFUSED(world.all_reduce(transpose(x, 0, 1)), "must be contiguous");
  EXPECT_REFUSED(world.all_reduce(x > 0), "cannot be summed");
  EXPECT_REFUSED(world.all_gather(x, tensor({1, 2, 3, 4, 5}, DType::f32)), "do not make 6");
  EXPECT_REFUSED(world.broadcast(x, size), "there is no rank");
}

/// `rare` is used by one row of some batches, `never` by none, and `frozen` does not learn.
struct Model : nn::Module {
  nn::Embedding embed{37, 12};
  nn::Linear mix{12, 12}, rare{12, 12}, never{12, 5}, frozen{12, 12}, output{12, 37};

  Model(std::uint64_t seed, DType dtype, Device device) {
    register_module("embed", embed);
    for (const auto& [name, layer] : {std::pair{"mix", &mix},
                                      {"rare", &rare},
                                      {"never", &never},
                                      {"frozen", &frozen},
                                      {"output", &output}})
      register_module(name, *layer);
    manual_seed(seed);
    for (const Tensor& p : parameters()) p.detach().copy_(randn(p.shape()) / 3);
    to(dtype);
    to(device);
    for (const Tensor& p : frozen.parameters()) p.requires_grad_(false);
  }

  /// The sum over one rank's rows. A rank has fewer labels than the next, and at times none.
  Tensor loss(int batch, int rank) const {
    manual_seed(100 * batch + rank);
    const Device device = embed.weight.device();
    const Tensor tokens = randint(0, 37, {9}), counts = arange(9) < (rank + batch) % 3 * 4;
    Tensor x = frozen(gelu(mix(embed(tokens.to(device)))));
    if (rank == 1 && batch % 4 == 1) x = rare(x);
    const Tensor labels = where(counts, randint(0, 37, {9}), -100).to(device);
    return cross_entropy(output.head(x), labels, {.reduction = Reduction::sum}).value;
  }
};

struct Training {
  Model model;
  std::unique_ptr<nn::Optimizer> optimizer;

  Training(std::uint64_t seed, DType dtype, Device device, bool adam = true)
      : model(seed, dtype, device) {
    std::vector<Tensor> matrices, vectors;
    for (const Tensor& p : model.parameters()) (p.dim() > 1 ? matrices : vectors).push_back(p);
    if (adam) {
      optimizer = std::make_unique<nn::AdamW>(
          matrices, nn::AdamWOptions{.lr = 0.01, .eps = 1e-3, .weight_decay = 0.5});
    } else {
      optimizer = std::make_unique<nn::SGD>(matrices, nn::SGDOptions{0.01, 0.9, 0.5});
    }
    optimizer->add_param_group({.params = vectors, .weight_decay = 0, .lr = 0.02});
  }

  /// A step of two batches, on the mean of the ranks [first, end). It gives the gradient's norm.
  double step(int number, int first, int end) const {
    optimizer->zero_grad();
    for (const int batch : {2 * number, 2 * number + 1}) {
      // In the third step, backward sends nothing.
      optimizer->set_requires_gradient_sync(batch % 2 == 1 && number != 2);
      for (int rank = first; rank < end; ++rank)
        (model.loss(batch, rank) / (end - first)).backward();
    }
    // A loop that logs its loss makes a collective of its own here.
    const Tensor ranks = joined->all_reduce(ones({}, DType::f32, joined->device()));
    EXPECT_EQ(ranks.item<double>(), joined->size());
    return optimizer->clip_and_step(3).item<double>();
  }
};

void expect_near(const StateDict& found, const StateDict& expected, double tolerance) {
  ASSERT_EQ(found.size(), expected.size());
  for (const auto& [name, x] : expected) {
    const auto wide = [](const Tensor& y) { return y.detach().to(Device::cpu()).to(DType::f64); };
    ASSERT_EQ(found.at(name).shape(), x.shape()) << name;
    EXPECT_LE(norm(wide(found.at(name)) - wide(x)).item<double>(),
              tolerance * norm(wide(x)).item<double>())
        << name;
  }
}

TEST_F(Ranks, TrainAsOneProcessDoes) {
  for (const auto& [dtype, tolerance] : {std::pair{DType::f64, 1e-12}, {DType::bf16, 5e-2}}) {
    for (const auto& [adam, bucket_size] : {std::pair{true, 1}, {true, 1 << 20}, {false, 500}}) {
      SCOPED_TRACE(to_string(dtype) + " in buckets of " + std::to_string(bucket_size));
      const Training alone(0, dtype, device, adam), shared(rank, dtype, device, adam);
      shared.optimizer->distribute(world, bucket_size);
      for (int number = 0; number < 4; ++number) {
        const double expected = alone.step(number, 0, size);
        EXPECT_GT(expected, 3) << "the step is not clipped";
        EXPECT_NEAR(shared.step(number, rank, rank + 1), expected, tolerance * expected);
      }
      expect_near(shared.model.state_dict(), alone.model.state_dict(), tolerance);
      expect_near(shared.optimizer->state_dict(),
                  rank == 0 ? alone.optimizer->state_dict() : StateDict{}, tolerance);
    }
  }
}

TEST_F(Ranks, ResumeFromTheStateOfOneProcess) {
  Training alone(0, DType::f64, device), shared(1, DType::f64, device);
  for (const int number : {0, 1}) alone.step(number, 0, size);
  shared.model.load_state_dict(alone.model.state_dict());
  shared.optimizer->distribute(world, 300);
  StateDict state = alone.optimizer->state_dict(), partial = state;
  partial.erase("1.moment2");
  EXPECT_REFUSED(shared.optimizer->load_state_dict(partial), "1.moment2 is missing");
  shared.optimizer->load_state_dict(state);
  alone.step(2, 0, size);
  shared.step(2, rank, rank + 1);
  expect_near(shared.model.state_dict(), alone.model.state_dict(), 1e-12);
}

TEST_F(Ranks, EachHoldsItsShareOfTheState) {
  const std::int64_t elements = 1 << 20, bucket_size = 1 << 14;
  const Tensor p = zeros({elements / 64, 64}, DType::bf16, device).requires_grad_();
  p.set_grad(ones_like(p));
  const auto before = static_cast<double>(memory_stats(device).allocated_bytes);
  reset_peak_memory(device);
  nn::AdamW optimizer({p});
  optimizer.distribute(world, bucket_size);
  optimizer.step();
  if (device.is_cuda() || rank > 0) optimizer.state_dict();
  // These are two moments and a master, and with several ranks the mean gradient.
  const double bytes = static_cast<double>(memory_stats(device).peak_allocated_bytes) - before;
  EXPECT_NEAR(bytes / elements, size == 1 ? 12 : 16.0 / size, 0.4);
  if (device.is_cpu() && rank == 0) optimizer.state_dict();  // It gets the whole, on the CPU.
}

TEST_F(Ranks, BackwardSendsTheBucketsThatAreComplete) {
  if (size == 1) GTEST_SKIP() << "there is one rank";
  const Tensor early = ones({64, 64}, DType::f32, device).requires_grad_(),
               late = ones({64, 64}, DType::f32, device).requires_grad_();
  nn::SGD optimizer({late, early}, {.lr = 1});
  optimizer.distribute(world, 1);
  // If the bucket had not left by then, the step would see this write, which autograd cannot.
  late.register_post_accumulate_grad_hook([&](const Tensor&) {
    synchronize(device);
    from_blob(early.grad().data_ptr(), {64}, DType::f32, {device}).fill_(100);
  });
  sum(early * (late * 2)).backward();
  optimizer.step();
  EXPECT_EQ(select(select(early.detach(), 0, 0), 0, 0).item<double>(), -1);
}

TEST_F(Ranks, MistakesInTheLoopAreErrors) {
  if (size == 1) GTEST_SKIP() << "there is one rank";
  const Training t(0, DType::f32, device);
  t.optimizer->distribute(world, 1);
  EXPECT_REFUSED(t.optimizer->distribute(world), "call distribute() once");
  EXPECT_REFUSED(t.optimizer->add_param_group({}), "must come before distribute()");
  t.model.loss(0, rank).backward();
  nn::clip_grad_norm_(t.model.parameters(), 1);
  EXPECT_REFUSED(t.optimizer->step(), "clip with clip_and_step()");
  EXPECT_REFUSED(t.model.loss(1, rank).backward(), "set_requires_gradient_sync(false)");

  // A step that is dropped leaves no trace.
  const Training alone(0, DType::f32, device);
  EXPECT_NEAR(t.step(0, rank, rank + 1), alone.step(0, 0, size), 1e-4);

  nn::SGD uneven({zeros({rank + 1}, DType::f32, device).requires_grad_()});
  EXPECT_REFUSED(uneven.distribute(world), "the ranks' parameters differ");
}

}  // namespace

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  const bool on_gpu = argc > 1 && std::string(argv[1]) == "cuda";
  const auto world = dist::Communicator::world(
      on_gpu ? dist::Job::from_environment().device() : Device::cpu(), std::chrono::minutes(1));
  if (on_gpu && world.device().is_cpu()) return 1;
  joined = &world;
  return RUN_ALL_TESTS();
}
