#pragma once
// For the files that call CUDA directly.

#include <fusel/tensor/stream.h>

#include <cuda_runtime_api.h>

namespace fusel::runtime {

/// Throws an Error that names `what` unless `status` is success.
void check(cudaError_t status, const char* what);

inline cudaStream_t handle(Stream stream) { return static_cast<cudaStream_t>(stream.handle()); }

/// A function of the driver, such as cuTensorMapEncodeTiled. It is looked up through the runtime so
/// that the library still loads on a machine without a driver.
template <class Function>
Function driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), name);
  return reinterpret_cast<Function>(function);
}

/// Makes a GPU current for a scope, and leaves the thread as it found it. Every CUDA call needs
/// one, as a call on a thread without a context would create one on GPU 0.
class DeviceScope {
 public:
  explicit DeviceScope(Device device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  bool pushed_ = false;
};

}  // namespace fusel::runtime
