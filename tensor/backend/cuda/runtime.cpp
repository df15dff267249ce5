#include <fusel/tensor/backend/cuda/api.h>
#include <fusel/tensor/backend/runtime.h>
#include <fusel/tensor/detail/fail.h>

namespace fusel::runtime {
namespace {

cudaEvent_t as_event(void* event) { return static_cast<cudaEvent_t>(event); }

Inventory take_inventory() {
  int count = 0, driver = 0;
  cudaDriverGetVersion(&driver);
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    cudaGetLastError();
    if (driver == 0) return {{}, "there is no NVIDIA driver"};
    if (status != cudaErrorInsufficientDriver) return {{}, cudaGetErrorString(status), true};
    return {
        {},
        fmt::format("the driver supports CUDA {}.{}, but this build of fusel needs one for CUDA {}",
                    driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000),
        true};
  }
  Inventory found{{}, "CUDA lists none"};
  for (int i = 0; i < count; ++i) {
    cudaDeviceProp gpu{};
    check(cudaGetDeviceProperties(&gpu, i), "cudaGetDeviceProperties");
    found.gpus.push_back({.name = gpu.name,
                          .capability = gpu.major * 10 + gpu.minor,
                          .sm_count = gpu.multiProcessorCount,
                          .shared_bytes = gpu.sharedMemPerBlockOptin,
                          .memory_bytes = gpu.totalGlobalMem});
  }
  return found;
}

/// Frees something of a GPU. Errors are ignored, as at exit CUDA may be gone before the last
/// tensor.
template <class F>
void free_on(Device device, F free) noexcept {
  try {
    const DeviceScope scope(device);
    free();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

bool is_pinned(const void* data) {
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, data), "copy");
  return attributes.type == cudaMemoryTypeHost || attributes.type == cudaMemoryTypeManaged;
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

std::size_t free_memory(Device device) {
  const DeviceScope scope(device);
  std::size_t free = 0, total = 0;
  check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  return free;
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

void release(Device device, void* data) noexcept {
  free_on(device, [=] { cudaFree(data); });
}

void* allocate_mapped(Device device, std::size_t bytes) {
  const DeviceScope scope(device);
  void* data = nullptr;
  check(cudaHostAlloc(&data, bytes, cudaHostAllocMapped | cudaHostAllocPortable), "cudaHostAlloc");
  return data;
}

void pin(Device device, void* data, std::size_t bytes) {
  const DeviceScope scope(device);
  if (cudaHostRegister(data, bytes, cudaHostRegisterDefault) != cudaSuccess) cudaGetLastError();
}

void unpin(Device device, void* data) noexcept {
  free_on(device, [=] { cudaHostUnregister(data), cudaGetLastError(); });
}

void copy(Stream stream, void* to, const void* from, std::size_t bytes) {
  const DeviceScope scope(stream.device());
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, handle(stream)), "copy");
  // CUDA stages pageable memory before it returns, but reads pinned memory only when the copy runs.
  if (is_pinned(from)) synchronize(stream);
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

std::shared_ptr<void> capture_graph(Stream stream, const std::function<void()>& work) {
  const DeviceScope scope(stream.device());
  // The stricter modes would forbid cudaMalloc, in other threads too.
  check(cudaStreamBeginCapture(handle(stream), cudaStreamCaptureModeRelaxed), "capture");
  std::exception_ptr error;
  try {
    work();
  } catch (...) {
    error = std::current_exception();
  }
  cudaGraph_t graph = nullptr;
  const cudaError_t status = cudaStreamEndCapture(handle(stream), &graph);
  const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> owner(graph, cudaGraphDestroy);
  if (error) cudaGetLastError(), std::rethrow_exception(error);
  check(status, "capture");
  cudaGraphExec_t ready = nullptr;
  check(cudaGraphInstantiate(&ready, graph), "capture");
  return {ready, [device = stream.device()](cudaGraphExec_t old) {
            free_on(device, [=] { cudaGraphExecDestroy(old); });
          }};
}

void launch_graph(Stream stream, void* graph) {
  const DeviceScope scope(stream.device());
  check(cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph), handle(stream)), "launch");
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

bool event_done(Device device, void* event) {
  const DeviceScope scope(device);
  const cudaError_t status = cudaEventQuery(as_event(event));
  if (status == cudaErrorNotReady) return false;
  check(status, "Event");
  return true;
}

void wait_for_event(Device device, void* event) {
  const DeviceScope scope(device);
  check(cudaEventSynchronize(as_event(event)), "Event");
}

void wait_for_event(Stream stream, void* event) {
  const DeviceScope scope(stream.device());
  check(cudaStreamWaitEvent(handle(stream), as_event(event)), "Stream::wait");
}

double elapsed_ms(Device device, void* start, void* end) {
  const DeviceScope scope(device);
  float ms = 0;
  check(cudaEventElapsedTime(&ms, as_event(start), as_event(end)), "elapsed_ms");
  return ms;
}

void destroy_event(Device device, void* event) noexcept {
  free_on(device, [=] { cudaEventDestroy(as_event(event)); });
}

}  // namespace fusel::runtime
