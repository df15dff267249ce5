#pragma once

#include <fusel/tensor/allocator.h>
#include <fusel/tensor/device.h>

namespace fusel {

/// The allocator behind a device's tensors. Its cache is off under AddressSanitizer, and when the
/// environment has FUSEL_NO_CACHE=1.
CachingAllocator& allocator(Device device);

/// All the memory that a device has, whether or not it is in use.
std::size_t total_memory(Device device);

/// What new tensors can still take. On a GPU, this leaves out what other processes hold.
std::size_t available_memory(Device device);

/// Throws OutOfMemory if `bytes` could never fit, so that work is refused before it fills the
/// device. The message starts with `what`.
void require_memory(Device device, double bytes, std::string_view what);

inline MemoryStats memory_stats(Device device) { return allocator(device).stats(); }
inline void reset_peak_memory(Device device) { allocator(device).reset_peak(); }
inline void empty_cache(Device device) { allocator(device).empty_cache(); }
inline void set_memory_limit(Device device, std::size_t bytes) {
  allocator(device).set_limit(bytes);
}

}  // namespace fusel
