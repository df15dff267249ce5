// Going back to the earlier GPU with cudaSetDevice() would create a context on it, which takes
// hundreds of megabytes. The driver's stack of contexts restores the thread without creating one.

#include <fusel/tensor/backend/cuda/api.h>
#include <fusel/tensor/backend/runtime.h>

#include <cuda.h>

#include <atomic>

namespace fusel::runtime {
namespace {

struct Driver {
  decltype(&cuDeviceGet) device = driver_function<decltype(device)>("cuDeviceGet");
  decltype(&cuDevicePrimaryCtxRetain) retain =
      driver_function<decltype(retain)>("cuDevicePrimaryCtxRetain");
  decltype(&cuCtxGetCurrent) context = driver_function<decltype(context)>("cuCtxGetCurrent");
  decltype(&cuCtxGetDevice) current = driver_function<decltype(current)>("cuCtxGetDevice");
  decltype(&cuCtxPushCurrent) push = driver_function<decltype(push)>("cuCtxPushCurrent");
  decltype(&cuCtxPopCurrent) pop = driver_function<decltype(pop)>("cuCtxPopCurrent");
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

/// The runtime's error codes have the driver's numbers.
void check_driver(CUresult status, const char* what) {
  check(static_cast<cudaError_t>(status), what);
}

/// The context that the runtime, and so PyTorch too, uses for this GPU. It is never released.
CUcontext primary_context(Device device) {
  static auto* const contexts = new std::vector<std::atomic<CUcontext>>(inventory().gpus.size());
  CUcontext context = (*contexts)[device.index()];
  if (context != nullptr) return context;
  CUdevice handle = 0;
  check_driver(driver().device(&handle, device.index()), "cuDeviceGet");
  check_driver(driver().retain(&context, handle), "cuDevicePrimaryCtxRetain");
  return (*contexts)[device.index()] = context;
}

}  // namespace

DeviceScope::DeviceScope(Device device) {
  // Asking for the device of no context is an error, which compute-sanitizer would report.
  CUcontext context = nullptr;
  CUdevice current = -1;
  if (driver().context(&context) == CUDA_SUCCESS && context != nullptr) driver().current(&current);
  if (current == device.index()) return;
  check_driver(driver().push(primary_context(device)), "cuCtxPushCurrent");
  pushed_ = true;
}

DeviceScope::~DeviceScope() {
  if (CUcontext popped = nullptr; pushed_) driver().pop(&popped);
}

}  // namespace fusel::runtime
