#pragma once

#include <fusel/tensor/backend/runtime.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/train/detail/common.h>

#include <sys/mman.h>

#include <cstring>
#include <future>

namespace fusel::training {

class PinnedMemory : public Upstream {
 public:
  explicit PinnedMemory(Device device) : device_(device) {}

  /// CUDA stalls other threads' launches while it pins, so the pages are made before, and are huge.
  void* allocate(std::size_t bytes, void* /*stream*/) override {
    void* data = std::aligned_alloc(2 << 20, bytes);
    if (data == nullptr) return nullptr;
    madvise(data, bytes, MADV_HUGEPAGE);
    runtime::pin(device_, std::memset(data, 0, bytes), bytes);
    return data;
  }
  void release(void* data, std::size_t /*bytes*/) noexcept override {
    runtime::unpin(device_, data);
    std::free(data);
  }
  std::unique_ptr<Fence> fence(void* /*stream*/) override { return nullptr; }
  std::string name() const override { return "the host"; }

 private:
  Device device_;
};

/// Writes files, in order, while a GPU trains. Tensors wait in the host's pinned memory, into which
/// a GPU copies many times as fast as a disk writes. On the CPU, or if the host has too little
/// memory, each write is done at once, from the tensors themselves.
class BackgroundWriter {
 public:
  enum class Kind : std::uint8_t { checkpoint, model };

  /// Starts to pin the memory for a checkpoint of this model.
  void prepare(const nn::Module& model) {
    const std::vector<Tensor> parameters = model.parameters();
    std::vector<std::size_t> sizes;
    for (const Tensor& p : parameters) {
      sizes.push_back(p.numel() * size_of(p.dtype()));
      // AdamW has two moments, and a master of a weight in 16 bits. Ranks gather theirs on the
      // host.
      if (p.requires_grad() && dist::Job::from_environment().size == 1)
        sizes.insert(sizes.end(), size_of(p.dtype()) == 2 ? 3 : 2, p.numel() * sizeof(float));
    }
    const Device device = parameters.at(0).device();
    if (device.is_cpu() || std::reduce(sizes.begin(), sizes.end()) > available_memory({}) / 3)
      return;
    pinned_ = std::make_shared<CachingAllocator>(std::make_shared<PinnedMemory>(device));
    write(Kind::checkpoint, [pinned = pinned_, sizes] {
      std::vector<std::shared_ptr<void>> held(sizes.size());
      std::ranges::transform(sizes, held.begin(), [&](std::size_t n) { return take(pinned, n); });
    });
  }

  /// Waits for the last write of this kind, and replaces the tensors by copies that stay as they
  /// are.
  void snapshot(Kind kind, const std::vector<StateDict*>& states) {
    if (!pinned_) return;
    if (const auto& last = last_of_kind_.at(static_cast<int>(kind)); last.valid()) last.get();
    for (StateDict* state : states) {
      for (auto& [name, x] : *state) {
        if (x.device().is_cpu() && is_exclusive(x)) continue;
        const std::shared_ptr<void> memory = take(pinned_, x.numel() * size_of(x.dtype()));
        x = from_blob(memory.get(), x.shape(), x.dtype(), {.owner = memory}).copy_(x);
      }
    }
  }

  /// If a write fails, the later ones are not done.
  void write(Kind kind, std::function<void()> work) {
    if (!pinned_) return work();
    // A future keeps its function, so the function lets go of what it holds.
    auto in_turn = [before = last_, work = std::move(work)]() mutable {
      const std::function<void()> own = std::exchange(work, {});
      if (before.valid()) std::exchange(before, {}).get();
      own();
    };
    last_ = last_of_kind_.at(static_cast<int>(kind)) =
        std::async(std::launch::async, std::move(in_turn));
  }

  // Both throw the error of a write that has failed.
  void check() const {
    if (last_.valid() && last_.wait_for(std::chrono::seconds(0)) == std::future_status::ready)
      wait();
  }
  void wait() const {
    if (last_.valid()) last_.get();
  }

 private:
  static std::shared_ptr<void> take(const std::shared_ptr<CachingAllocator>& from,
                                    std::size_t bytes) {
    return {from->allocate(bytes), [from](void* data) { from->deallocate(data); }};
  }

  std::shared_ptr<CachingAllocator> pinned_;  // null if writes are done at once
  std::array<std::shared_future<void>, 2> last_of_kind_;
  std::shared_future<void> last_;
};

}  // namespace fusel::training
