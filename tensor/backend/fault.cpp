#include <fusel/tensor/backend/fault.h>
#include <fusel/tensor/backend/runtime.h>
#include <fusel/tensor/detail/fail.h>

#include <atomic>
#include <memory>

namespace fusel::kernels {
namespace {

Fault& fault_of(Device device) {
  thread_local Fault host;
  if (device.is_cpu()) return host;
  // In host memory, so that looking for a fault costs no copy.
  static Fault* const gpus = [] {
    auto* faults = static_cast<Fault*>(runtime::allocate_mapped(cuda_device_count() * sizeof host));
    std::uninitialized_default_construct_n(faults, cuda_device_count());
    return faults;
  }();
  return gpus[device.index()];
}

}  // namespace

Alarm alarm(Device device, const char* op, const char* message) {
  return {&fault_of(device), op, message};
}

void throw_if_faulted(Device device) {
  Fault& fault = fault_of(device);
  const std::atomic_ref state(fault.state);
  int expected = Fault::raised;
  if (state != expected || !state.compare_exchange_strong(expected, Fault::claimed)) return;
  const Fault seen = fault;
  state = Fault::clear;
  fail("{}: {}", seen.op, fmt::format(fmt::runtime(seen.message), seen.value, seen.limit));
}

}  // namespace fusel::kernels
