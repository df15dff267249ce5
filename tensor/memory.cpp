#include <fusel/tensor/backend/runtime.h>
#include <fusel/tensor/detail/environment.h>
#include <fusel/tensor/detail/fail.h>
#include <fusel/tensor/memory.h>
#include <fusel/tensor/stream.h>

#include <sys/resource.h>
#include <sys/sysinfo.h>

#include <cstdlib>
#include <fstream>
#include <vector>

namespace fusel {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr bool address_sanitizer = true;
#else
constexpr bool address_sanitizer = false;
#endif

class EventFence : public Upstream::Fence {
 public:
  explicit EventFence(Stream stream) : event_(stream) {}
  bool passed() const override { return event_.done(); }
  void wait() override { event_.synchronize(); }

 private:
  Event event_;
};

class DeviceMemory : public Upstream {
 public:
  explicit DeviceMemory(Device device) : device_(device) {}

  void* allocate(std::size_t bytes, void* /*stream*/) override {
    if (device_.is_cuda()) return runtime::allocate(device_, bytes);
    void* data = nullptr;
    return posix_memalign(&data, 256, bytes) == 0 ? data : nullptr;
  }
  void release(void* data, std::size_t /*bytes*/) noexcept override {
    device_.is_cuda() ? runtime::release(device_, data) : std::free(data);
  }
  std::unique_ptr<Fence> fence(void* stream) override {
    return std::make_unique<EventFence>(Stream(device_, stream));
  }
  bool overcommits() const override { return device_.is_cpu(); }
  std::string name() const override { return to_string(device_); }

 private:
  Device device_;
};

/// RAM and swap, or less if a container or ulimit -v allows less.
std::size_t host_memory() {
  struct sysinfo machine{};
  sysinfo(&machine);
  std::size_t ram = machine.totalram * machine.mem_unit;
  if (std::size_t limit = 0; std::ifstream("/sys/fs/cgroup/memory.max") >> limit)
    ram = std::min(ram, limit);
  rlimit addresses{};
  getrlimit(RLIMIT_AS, &addresses);
  return std::min<std::size_t>(ram + machine.totalswap * machine.mem_unit, addresses.rlim_cur);
}

// Allocators are never destroyed, since a static tensor may outlive any other static.
CachingAllocator* make_allocator(Device device) {
  auto* made = new CachingAllocator(std::make_shared<DeviceMemory>(device));
  made->set_caching(!address_sanitizer && !environment_switch("FUSEL_NO_CACHE"));
  return made;
}

}  // namespace

CachingAllocator& allocator(Device device) {
  if (device.is_cpu()) {
    static auto* const host = make_allocator(device);
    return *host;
  }
  static const auto* const gpus = [] {
    auto* all = new std::vector<CachingAllocator*>(cuda_device_count());
    for (int i = 0; i < cuda_device_count(); ++i) {
      if (runtime::inventory().gpus[i].is_usable()) (*all)[i] = make_allocator(Device::cuda(i));
    }
    return all;
  }();
  return *(*gpus)[device.index()];
}

std::size_t total_memory(Device device) {
  static const std::size_t host = host_memory();
  return device.is_cpu() ? host : runtime::gpu(device).memory_bytes;
}

std::size_t available_memory(Device device) {
  const MemoryStats held = memory_stats(device);
  const std::size_t ours =
      device.is_cpu() ? total_memory(device) : runtime::free_memory(device) + held.reserved_bytes;
  return ours - std::min(ours, held.allocated_bytes);
}

void require_memory(Device device, double bytes, std::string_view what) {
  if (bytes <= static_cast<double>(total_memory(device))) return;
  fail<OutOfMemory>("{} needs at least {:.1f} GiB, but {} has {}", what, bytes / 0x1p30, device,
                    format_bytes(total_memory(device)));
}

}  // namespace fusel
