#pragma once
// The part of the CUDA runtime that the library uses, without its headers. runtime_cuda.cpp
// implements it; in a build without CUDA runtime_none.cpp does.

#include <fusel/tensor/device.h>
#include <fusel/tensor/stream.h>

#include <cstddef>
#include <string>
#include <vector>

namespace fusel::runtime {

inline constexpr bool built_with_cuda = FUSEL_CUDA;

struct Gpu {
  std::string name;
  int capability;  // 90 for 9.0
  int sm_count;
  std::size_t shared_bytes;  // the most that one block may have
};

struct Inventory {
  std::vector<Gpu> gpus;
  std::string why_none;
};

const Inventory& inventory();
inline const Gpu& gpu(Device device) { return inventory().gpus[device.index()]; }

/// Whether kernels for compute capability 9.0 may run.
inline bool hopper_kernels(Device device) {
  return FUSEL_HOPPER && device.is_cuda() && gpu(device).capability == 90 && !portable_kernels();
}

/// Null when the GPU is full.
void* allocate(Device device, std::size_t bytes);
void release(Device device, void* data) noexcept;
/// Host memory that every GPU can write. It is never freed.
void* allocate_mapped(std::size_t bytes);
void copy(Stream stream, void* to, const void* from, std::size_t bytes);

void* create_stream(Device device);
void synchronize(Stream stream);
void synchronize(Device device);

void* record_event(Stream stream);
bool event_done(void* event);
void wait_for_event(void* event);
void wait_for_event(Stream stream, void* event);
double elapsed_ms(void* start, void* end);
void destroy_event(void* event) noexcept;

}  // namespace fusel::runtime
