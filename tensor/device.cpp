#include <fusel/tensor/backend/runtime.h>
#include <fusel/tensor/detail/environment.h>
#include <fusel/tensor/detail/fail.h>
#include <fusel/tensor/device.h>

#include <atomic>

namespace fusel {
namespace {

std::atomic<bool>& portable_switch() {
  static std::atomic<bool> on = environment_switch("FUSEL_PORTABLE_KERNELS");
  return on;
}

}  // namespace

int cuda_device_count() { return static_cast<int>(runtime::inventory().gpus.size()); }

Device Device::cuda(int index) {
  const int count = cuda_device_count();
  if (count == 0) fail("Device::cuda: no GPU is available: {}", runtime::inventory().why_none);
  if (index < 0 || index >= count) fail("Device::cuda: no GPU {} among {}", index, count);
  return Device(index);
}

Device Device::best() { return cuda_device_count() > 0 ? cuda(0) : cpu(); }

std::string Device::name() const { return is_cpu() ? "CPU" : runtime::gpu(*this).name; }

void set_portable_kernels(bool portable) { portable_switch() = portable; }
bool portable_kernels() { return portable_switch(); }

}  // namespace fusel
