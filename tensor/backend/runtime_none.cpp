// Without CUDA no Device names a GPU, so only inventory() is ever reached.

#include <fusel/tensor/backend/runtime.h>
#include <fusel/tensor/detail/fail.h>

namespace fusel::runtime {
namespace {

[[noreturn]] void unavailable() { fail("cuda: {}", inventory().why_none); }

}  // namespace

const Inventory& inventory() {
  static const Inventory none{{}, "fusel was built without CUDA"};
  return none;
}

void* allocate(Device, std::size_t) { unavailable(); }
void release(Device, void*) noexcept {}
void* allocate_mapped(std::size_t) { unavailable(); }
void copy(Stream, void*, const void*, std::size_t) { unavailable(); }
void* create_stream(Device) { unavailable(); }
void synchronize(Stream) { unavailable(); }
void synchronize(Device) { unavailable(); }
void* record_event(Stream) { unavailable(); }
bool event_done(void*) { unavailable(); }
void wait_for_event(void*) { unavailable(); }
void wait_for_event(Stream, void*) { unavailable(); }
double elapsed_ms(void*, void*) { unavailable(); }
void destroy_event(void*) noexcept {}

}  // namespace fusel::runtime
