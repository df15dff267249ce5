// Without CUDA no Device names a GPU, so only inventory() is ever reached.

#include <fusel/tensor/backend/runtime.h>
#include <fusel/tensor/detail/fail.h>

#include <unistd.h>

namespace fusel::runtime {
namespace {

[[noreturn]] void unavailable() { fail("cuda: {}", inventory().why_none); }

}  // namespace

const Inventory& inventory() {
  static const Inventory none{.gpus = {},
                              .why_none =
                                  "this build of fusel has no CUDA kernels, as " FUSEL_WHY_NO_CUDA
                                  "; build it again with nvcc 12.8 or later on the PATH, and give "
                                  "pip --force-reinstall --no-deps --no-cache-dir",
                              .has_hidden_gpus = access("/dev/nvidiactl", F_OK) == 0};
  return none;
}

std::size_t free_memory(Device) { unavailable(); }
void* allocate(Device, std::size_t) { unavailable(); }
void release(Device, void*) noexcept {}
void* allocate_mapped(Device, std::size_t) { unavailable(); }
void pin(Device, void*, std::size_t) { unavailable(); }
void unpin(Device, void*) noexcept {}
void copy(Stream, void*, const void*, std::size_t) { unavailable(); }
void* create_stream(Device) { unavailable(); }
void synchronize(Stream) { unavailable(); }
void synchronize(Device) { unavailable(); }
std::shared_ptr<void> capture_graph(Stream, const std::function<void()>&) { unavailable(); }
void launch_graph(Stream, void*) { unavailable(); }
void* record_event(Stream) { unavailable(); }
bool event_done(Device, void*) { unavailable(); }
void wait_for_event(Device, void*) { unavailable(); }
void wait_for_event(Stream, void*) { unavailable(); }
double elapsed_ms(Device, void*, void*) { unavailable(); }
void destroy_event(Device, void*) noexcept {}

}  // namespace fusel::runtime
