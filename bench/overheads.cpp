// What the host pays for an allocation and for an op.

#include "measure.h"

#if FUSEL_CUDA
#include <cuda_runtime_api.h>
#endif

#include <array>
#include <cstdlib>

namespace bench {
namespace {

using namespace fusel;

/// Keeps 16 allocations of 256 bytes to 64 MiB alive, and replaces one at each iteration.
void add_allocator(const char* name, const std::function<void*(std::size_t)>& allocate,
                   const std::function<void(void*)>& free) {
  benchmark::RegisterBenchmark(
      name,
      [=](benchmark::State& state) {
        std::array<void*, 16> live{};
        std::size_t turn = 0;
        const auto replace = [&] {
          void*& slot = live[++turn % live.size()];
          if (slot != nullptr) free(slot);
          benchmark::DoNotOptimize(slot = allocate(std::size_t{256} << turn * 7 % 19));
        };
        for (int i = 0; i < 400; ++i) replace();
        while (state.KeepRunning()) replace();
        for (void* data : live) free(data);
      })
      ->Unit(benchmark::kMicrosecond)
      ->MinTime(0.1);
}

/// A chain of products of one element, so that the arithmetic is next to nothing. The tape's cost
/// is the difference between `recorded` and the same kernels, two an op, without it.
void add_chain(const char* name, bool recorded) {
  constexpr int ops = 1000;
  benchmark::RegisterBenchmark(name, [=](benchmark::State& state) {
    const Tensor x = ones({1}).requires_grad_(recorded), factor = ones({1});
    while (state.KeepRunningBatch(ops)) {
      Tensor y = x;
      for (int i = 0; i < (recorded ? ops : 2 * ops); ++i) y = y * factor;
      if (recorded) y.backward();
    }
  })->Unit(benchmark::kMicrosecond);
}

/// The host's time for a loss and its backward, as call_overhead.py takes it through PyTorch.
void add_tiny_loss(Device device) {
  benchmark::RegisterBenchmark("tiny loss", [=](benchmark::State& state) {
    const Tensor z = randn({4, 64}, DType::f32, device).requires_grad_();
    const Tensor labels = arange(4, DType::i64, device);
    while (state.KeepRunning()) {
      cross_entropy(z, labels).value.backward();
      z.set_grad({});
    }
  })->Unit(benchmark::kMicrosecond);
}

}  // namespace

void register_overheads(Device device) {
  add_chain("tape/forward_and_backward", true);
  add_chain("tape/kernels_alone", false);
  add_tiny_loss(device);
  CachingAllocator* cache = &allocator(device);
  add_allocator(
      "allocator/fusel", [=](std::size_t bytes) { return cache->allocate(bytes); },
      [=](void* data) { cache->deallocate(data); });
  if (device.is_cpu()) return add_allocator("allocator/malloc", std::malloc, std::free);
#if FUSEL_CUDA
  cudaMemPool_t pool = nullptr;
  std::uint64_t keep_everything = UINT64_MAX;
  cudaDeviceGetDefaultMemPool(&pool, device.index());
  cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep_everything);
  const auto through = [](auto call) {
    return [=](std::size_t bytes) {
      void* data = nullptr;
      if (call(&data, bytes) != cudaSuccess) throw OutOfMemory("CUDA could not allocate");
      return data;
    };
  };
  add_allocator("allocator/cudaMalloc",
                through([](void** to, auto bytes) { return cudaMalloc(to, bytes); }), cudaFree);
  add_allocator("allocator/cudaMallocAsync",
                through([](void** to, auto bytes) { return cudaMallocAsync(to, bytes, nullptr); }),
                [](void* data) { cudaFreeAsync(data, nullptr); });
#endif
}

}  // namespace bench
