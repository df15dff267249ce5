#include <fusel/tensor/backend/runtime.h>
#include <fusel/tensor/detail/graphs.h>
#include <fusel/tensor/memory.h>

#include <mutex>

namespace fusel {
namespace {

// Streams are used again, as cached memory and a cuBLAS handle stay tied to each.
std::mutex idle_mutex;
std::multimap<int, void*> idle_streams;  // by the number of their GPU

}  // namespace

Graphs::Graphs(Device device) : stream_(device, nullptr) {
  if (device.is_cpu()) return;
  const std::scoped_lock lock(idle_mutex);
  const auto idle = idle_streams.extract(device.index());
  stream_ = {device, idle ? idle.mapped() : runtime::create_stream(device)};
  allocator(device).hold(stream_.handle(), true);
}

Graphs::~Graphs() {
  if (stream_.device().is_cpu()) return;
  allocator(stream_.device()).hold(stream_.handle(), false);
  const std::scoped_lock lock(idle_mutex);
  idle_streams.emplace(stream_.device().index(), stream_.handle());
}

void Graphs::run(std::int64_t key, const std::function<void()>& work) {
  if (stream_.device().is_cpu()) return work();
  const Stream caller = current_stream(stream_.device());
  if (const auto found = captured_.find(key); found != captured_.end())
    return runtime::launch_graph(caller, found->second.get());
  // A capture runs nothing. The true run comes first, as it also loads kernels and fills caches.
  const StreamGuard guard(stream_);
  stream_.wait(caller);
  work();
  caller.wait(stream_);
  captured_.emplace(key, runtime::capture_graph(stream_, work));
}

}  // namespace fusel
