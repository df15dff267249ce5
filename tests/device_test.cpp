// Which GPU is chosen, and what the library leaves of CUDA's state.

#include <fusel/tensor/backend/runtime.h>

#include "support.h"

#if FUSEL_CUDA
#include <fusel/tensor/backend/cuda/api.h>

#include <cuda.h>
#endif

#include <thread>

namespace fusel::test {
namespace {

TEST(Inventory, AnOldGpuDoesNotHideAUsableOne) {
  const runtime::Gpu old{"T4", 75, 40, 0, 0}, usable{"H100", 90, 132, 0, 0};
  const runtime::Inventory mixed{{old, usable}, ""}, only_old{{old}, ""};
  EXPECT_EQ(mixed.first_usable(), 1);
  EXPECT_EQ(mixed.passed_over(),
            std::vector<std::string>{"cuda:0 (T4) has compute capability 7.5, and 8.0 is needed"});
  EXPECT_EQ(only_old.first_usable(), -1);
  EXPECT_EQ((runtime::Inventory{{}, "old driver", true}.passed_over()),
            std::vector<std::string>{"old driver"});
  EXPECT_TRUE((runtime::Inventory{{}, "no driver"}.passed_over().empty()));
}

TEST(Memory, WhatCannotFitIsRefusedAtOnceWithoutALossesAdvice) {
  const Tensor huge = expand(zeros({}), {1LL << 45});
  EXPECT_THROW(huge.to_vector<double>(), OutOfMemory);
  EXPECT_TRUE(throws([&] { huge.to_vector<float>(); }, {"to_vector", "131072.0 GiB"}));
  EXPECT_TRUE(throws(
      [] {
        nn::Decoder(R"({"model_type": "llama", "hidden_size": 131072, "num_hidden_layers": 1024})");
      },
      {"the model needs at least", "GiB"}));
  set_memory_limit({}, 0);
  try {
    empty({1 << 28});
    ADD_FAILURE() << "nothing was thrown";
  } catch (const OutOfMemory& error) {
    EXPECT_EQ(std::string(error.what()).find("chunk_rows"), std::string::npos);
  }
  set_memory_limit({}, SIZE_MAX);
}

#if FUSEL_CUDA

using CudaState = OnDevice;
INSTANTIATE_TEST_SUITE_P(, CudaState, testing::Values(Where::cuda), name_of);

// A call that is made without a DeviceScope would leave the context of GPU 0 current.
TEST_P(CudaState, AThreadWithoutAContextIsLeftWithoutOne) {
  const auto current = runtime::driver_function<decltype(&cuCtxGetCurrent)>("cuCtxGetCurrent");
  std::thread([&] {
    const StreamGuard guard{Stream(device)};
    const Event start(current_stream(device));
    const Head head{leaf(normal({256, 64}, 1, DType::bf16)),
                    leaf(normal({3000, 64}, 1, DType::bf16))};
    cross_entropy(head, labels_for({256}, 3000)).value.backward();
    values(topk(head.weight.grad(), 2).indices);
    const Event end(current_stream(device));
    EXPECT_GT(elapsed_ms(start, end), 0);
    EXPECT_TRUE(end.done());
    empty({1 << 26}, DType::f32, device);
    empty_cache(device);
    CUcontext context = nullptr;
    EXPECT_EQ(current(&context), CUDA_SUCCESS);
    EXPECT_EQ(context, nullptr);
  }).join();
}

TEST_P(CudaState, PinnedMemoryMayBeRefilledOnceItIsCopied) {
  constexpr std::int64_t count = 1 << 20;
  auto* pinned = static_cast<float*>(runtime::allocate_mapped(device, count * sizeof(float)));
  std::fill_n(pinned, count, 1.F);
  const Tensor big = normal({4096, 4096});
  for (int i = 0; i < 20; ++i) matmul(big, big);  // These keep the copy waiting in the queue.
  const Tensor copy = from_blob(pinned, {count}, DType::f32).to(device);
  std::fill_n(pinned, count, 2.F);
  EXPECT_EQ(sum(copy).item<double>(), count);
}

#endif

}  // namespace
}  // namespace fusel::test
