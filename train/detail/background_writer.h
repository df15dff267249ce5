#pragma once

#include <fusel/io/safetensors.h>
#include <fusel/nn/module.h>
#include <fusel/tensor/allocator.h>

#include <future>

namespace fusel::training {

/// Writes files, in order, while a GPU trains. Tensors wait in the host's pinned memory, into which
/// a GPU copies many times as fast as a disk writes. On the CPU, or if the host has too little
/// memory, each write is done at once, from the tensors themselves.
class BackgroundWriter {
 public:
  enum class Kind : std::uint8_t { checkpoint, model };

  /// Starts to pin the memory for a checkpoint of this model.
  void prepare(const nn::Module& model);

  /// Waits for the last write of this kind, and replaces the tensors by copies that stay as they
  /// are.
  void snapshot(Kind kind, const std::vector<StateDict*>& states);
  /// If a write fails, the later ones are not done.
  void write(Kind kind, std::function<void()> work);
  // Both throw the error of a write that has failed.
  void check() const;
  void wait() const;

 private:
  std::shared_ptr<CachingAllocator> pinned_;  // null if writes are done at once
  std::array<std::shared_future<void>, 2> last_of_kind_;
  std::shared_future<void> last_;
};

}  // namespace fusel::training
