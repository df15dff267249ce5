#pragma once
// For the files that call CUDA directly.

#include <fusel/tensor/stream.h>

#include <cuda_runtime_api.h>

namespace fusel::runtime {

/// Throws an Error that names `what` unless `status` is success.
void check(cudaError_t status, const char* what);

inline cudaStream_t handle(Stream stream) { return static_cast<cudaStream_t>(stream.handle()); }

/// Makes a GPU current for a scope, leaving the host program's choice as it was.
class DeviceScope {
 public:
  explicit DeviceScope(Device device) : wanted_(device.index()) {
    check(cudaGetDevice(&previous_), "cudaGetDevice");
    if (previous_ != wanted_) check(cudaSetDevice(wanted_), "cudaSetDevice");
  }
  ~DeviceScope() {
    if (previous_ != wanted_) cudaSetDevice(previous_);
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  int wanted_;
  int previous_ = 0;
};

}  // namespace fusel::runtime
