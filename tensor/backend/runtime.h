#pragma once
// The part of the CUDA runtime that the library uses, without its headers. cuda/runtime.cpp
// implements it, and in a build without CUDA runtime_none.cpp does.

#include <fusel/tensor/device.h>
#include <fusel/tensor/stream.h>

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

namespace fusel::runtime {

inline constexpr bool built_with_cuda = FUSEL_CUDA, built_for_hopper = FUSEL_HOPPER;

struct Gpu {
  std::string name;
  int capability;  // This is 90 for compute capability 9.0.
  int sm_count;
  std::size_t shared_bytes;  // One block may have this much shared memory.
  std::size_t memory_bytes;

  bool is_usable() const { return capability >= 80; }
};

/// What CUDA finds on this machine.
struct Inventory {
  /// The GPUs keep CUDA's numbers, so those that are too old are listed too.
  std::vector<Gpu> gpus;
  /// Says why the list is empty, if it is.
  std::string why_none;
  /// Whether the list is empty though the machine has NVIDIA's driver.
  bool has_hidden_gpus = false;

  /// The number of the first usable GPU, or -1.
  int first_usable() const;
  /// Gives one reason for each GPU that cannot be used.
  std::vector<std::string> passed_over() const;
};

const Inventory& inventory();
inline const Gpu& gpu(Device device) { return inventory().gpus[device.index()]; }

/// Whether kernels for compute capability 9.0 may run.
inline bool hopper_kernels(Device device) {
  return built_for_hopper && device.is_cuda() && gpu(device).capability == 90 &&
         !portable_kernels();
}

/// The bytes that no process has taken.
std::size_t free_memory(Device device);
/// Null when the GPU is full.
void* allocate(Device device, std::size_t bytes);
void release(Device device, void* data) noexcept;
/// Host memory that every GPU can write. It is never freed.
void* allocate_mapped(Device device, std::size_t bytes);
/// Page-locks host memory if it can, which makes copies faster.
void pin(Device device, void* data, std::size_t bytes);
void unpin(Device device, void* data) noexcept;
/// Queues a copy. A source on the host may be reused as soon as this returns.
void copy(Stream stream, void* to, const void* from, std::size_t bytes);

void* create_stream(Device device);
void synchronize(Stream stream);
void synchronize(Device device);

/// A graph of the kernels that `work` queues on the stream. They do not run.
std::shared_ptr<void> capture_graph(Stream stream, const std::function<void()>& work);
void launch_graph(Stream stream, void* graph);

void* record_event(Stream stream);
bool event_done(Device device, void* event);
void wait_for_event(Device device, void* event);
void wait_for_event(Stream stream, void* event);
double elapsed_ms(Device device, void* start, void* end);
void destroy_event(Device device, void* event) noexcept;

}  // namespace fusel::runtime
