#include <fusel/tensor/backend/runtime.h>
#include <fusel/tensor/detail/environment.h>
#include <fusel/tensor/detail/fail.h>
#include <fusel/tensor/device.h>

#include <algorithm>
#include <atomic>

namespace fusel {
namespace {

std::atomic<bool>& portable_switch() {
  static std::atomic<bool> on = environment_switch("FUSEL_PORTABLE_KERNELS");
  return on;
}

std::atomic<bool> deterministic_switch = false;

std::string too_old(const runtime::Gpu& gpu, std::size_t index) {
  return fmt::format("cuda:{} ({}) has compute capability {}.{}, and 8.0 is needed", index,
                     gpu.name, gpu.capability / 10, gpu.capability % 10);
}

}  // namespace

int runtime::Inventory::first_usable() const {
  const auto found = std::ranges::find_if(gpus, &Gpu::is_usable);
  return found == gpus.end() ? -1 : static_cast<int>(found - gpus.begin());
}

std::vector<std::string> runtime::Inventory::passed_over() const {
  if (has_hidden_gpus) return {why_none};
  std::vector<std::string> reasons;
  for (std::size_t i = 0; i < gpus.size(); ++i) {
    if (!gpus[i].is_usable()) reasons.push_back(too_old(gpus[i], i));
  }
  return reasons;
}

int cuda_device_count() {
  const runtime::Inventory& found = runtime::inventory();
  return found.first_usable() < 0 ? 0 : static_cast<int>(found.gpus.size());
}

std::vector<std::string> unusable_gpus() { return runtime::inventory().passed_over(); }

Device Device::cuda(int index) {
  const runtime::Inventory& found = runtime::inventory();
  const auto count = std::ssize(found.gpus);
  if (count == 0) fail("Device::cuda: no GPU is available: {}", found.why_none);
  if (index < 0 || index >= count) fail("Device::cuda: no GPU {} among {}", index, count);
  if (!found.gpus[index].is_usable()) fail("Device::cuda: {}", too_old(found.gpus[index], index));
  return Device(index);
}

Device Device::best() { return Device(runtime::inventory().first_usable()); }

std::string Device::name() const { return is_cpu() ? "CPU" : runtime::gpu(*this).name; }

void set_portable_kernels(bool portable) { portable_switch() = portable; }
bool portable_kernels() { return portable_switch(); }
void set_deterministic(bool required) { deterministic_switch = required; }
bool deterministic() { return deterministic_switch; }

}  // namespace fusel
