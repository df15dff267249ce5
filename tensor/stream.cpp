#include <fusel/tensor/backend/fault.h>
#include <fusel/tensor/backend/runtime.h>
#include <fusel/tensor/detail/fail.h>
#include <fusel/tensor/stream.h>

#include <array>
#include <map>
#include <mutex>

namespace fusel {
namespace {

thread_local const StreamGuard* innermost_guard = nullptr;

// Streams are never destroyed, because cached memory stays tied to the stream that used it.
void* next_pooled_stream(Device device) {
  struct Pool {
    std::array<void*, 32> streams{};
    std::size_t taken = 0;
  };
  static std::mutex mutex;
  static std::map<int, Pool> pools;
  const std::scoped_lock lock(mutex);
  Pool& pool = pools[device.index()];
  void*& stream = pool.streams[pool.taken++ % pool.streams.size()];
  if (stream == nullptr) stream = runtime::create_stream(device);
  return stream;
}

}  // namespace

Stream::Stream(Device device)
    : Stream(device, device.is_cuda() ? next_pooled_stream(device) : nullptr) {}

void Stream::synchronize() const {
  if (device_.is_cuda()) runtime::synchronize(*this);
  kernels::throw_if_faulted(device_);
}

void Stream::wait(const Event& event) const {
  if (device_.is_cpu()) {
    event.synchronize();
  } else if (event.handle_) {
    runtime::wait_for_event(*this, event.handle_.get());
  }
}

void Stream::wait(Stream other) const { wait(Event(other)); }

Stream current_stream(Device device) {
  for (const StreamGuard* guard = innermost_guard; guard != nullptr; guard = guard->outer_) {
    if (guard->stream_.device() == device) return guard->stream_;
  }
  return {device, nullptr};
}

StreamGuard::StreamGuard(Stream stream) : stream_(stream), outer_(innermost_guard) {
  innermost_guard = this;
}

StreamGuard::~StreamGuard() { innermost_guard = outer_; }

Event::Event(Stream stream) : device_(stream.device()), time_(std::chrono::steady_clock::now()) {
  if (device_.is_cpu()) return;
  handle_ = {runtime::record_event(stream),
             [device = device_](void* event) { runtime::destroy_event(device, event); }};
}

bool Event::done() const { return !handle_ || runtime::event_done(device_, handle_.get()); }

void Event::synchronize() const {
  if (handle_) runtime::wait_for_event(device_, handle_.get());
}

double elapsed_ms(const Event& start, const Event& end) {
  if (!start.handle_ != !end.handle_) fail("elapsed_ms: one event is the CPU's and one a GPU's");
  if (!end.handle_) {
    return std::chrono::duration<double, std::milli>(end.time_ - start.time_).count();
  }
  start.synchronize();
  end.synchronize();
  return runtime::elapsed_ms(end.device_, start.handle_.get(), end.handle_.get());
}

void synchronize(Device device) {
  if (device.is_cuda()) runtime::synchronize(device);
  kernels::throw_if_faulted(device);
}

}  // namespace fusel
