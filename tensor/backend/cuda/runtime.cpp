#include <fusel/tensor/backend/cuda/api.h>
#include <fusel/tensor/backend/runtime.h>
#include <fusel/tensor/detail/fail.h>

namespace fusel::runtime {
namespace {

cudaEvent_t as_event(void* event) { return static_cast<cudaEvent_t>(event); }

Inventory take_inventory() {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    cudaGetLastError();
    const bool no_driver = status == cudaErrorInsufficientDriver;
    return {{}, no_driver ? "the CUDA driver is missing or too old" : cudaGetErrorString(status)};
  }
  Inventory found{{}, "CUDA lists none"};
  for (int i = 0; i < count; ++i) {
    cudaDeviceProp gpu{};
    check(cudaGetDeviceProperties(&gpu, i), "cudaGetDeviceProperties");
    if (gpu.major < 8) {
      return {{}, fmt::format("{} is older than compute capability 8.0", +gpu.name)};
    }
    found.gpus.push_back({gpu.name, gpu.major * 10 + gpu.minor, gpu.multiProcessorCount,
                          gpu.sharedMemPerBlockOptin});
  }
  return found;
}

}  // namespace

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  fail("{}: CUDA error: {}", what, cudaGetErrorString(status));
}

const Inventory& inventory() {
  static const Inventory found = take_inventory();
  return found;
}

void* allocate(Device device, std::size_t bytes) {
  const DeviceScope scope(device);
  void* data = nullptr;
  const cudaError_t status = cudaMalloc(&data, bytes);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    return nullptr;
  }
  check(status, "cudaMalloc");
  return data;
}

// Errors are ignored: at exit the runtime may be gone before the last tensor.
void release(Device /*device*/, void* data) noexcept { cudaFree(data); }

void* allocate_mapped(std::size_t bytes) {
  void* data = nullptr;
  check(cudaHostAlloc(&data, bytes, cudaHostAllocMapped | cudaHostAllocPortable), "cudaHostAlloc");
  return data;
}

void copy(Stream stream, void* to, const void* from, std::size_t bytes) {
  const DeviceScope scope(stream.device());
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, handle(stream)), "copy");
}

void* create_stream(Device device) {
  const DeviceScope scope(device);
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "Stream");
  return stream;
}

void synchronize(Stream stream) {
  const DeviceScope scope(stream.device());
  check(cudaStreamSynchronize(handle(stream)), "synchronize");
}

void synchronize(Device device) {
  const DeviceScope scope(device);
  check(cudaDeviceSynchronize(), "synchronize");
}

void* record_event(Stream stream) {
  const DeviceScope scope(stream.device());
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event), "Event");
  const cudaError_t status = cudaEventRecord(event, handle(stream));
  if (status != cudaSuccess) cudaEventDestroy(event);
  check(status, "Event");
  return event;
}

bool event_done(void* event) {
  const cudaError_t status = cudaEventQuery(as_event(event));
  if (status == cudaErrorNotReady) return false;
  check(status, "Event");
  return true;
}

void wait_for_event(void* event) { check(cudaEventSynchronize(as_event(event)), "Event"); }

void wait_for_event(Stream stream, void* event) {
  const DeviceScope scope(stream.device());
  check(cudaStreamWaitEvent(handle(stream), as_event(event)), "Stream::wait");
}

double elapsed_ms(void* start, void* end) {
  float ms = 0;
  check(cudaEventElapsedTime(&ms, as_event(start), as_event(end)), "elapsed_ms");
  return ms;
}

void destroy_event(void* event) noexcept { cudaEventDestroy(as_event(event)); }

}  // namespace fusel::runtime
