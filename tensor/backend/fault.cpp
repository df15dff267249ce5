#include <fusel/tensor/backend/fault.h>
#include <fusel/tensor/backend/runtime.h>
#include <fusel/tensor/detail/fail.h>

#include <atomic>
#include <list>
#include <mutex>

namespace fusel::kernels {
namespace {

/// Where the kernels of one thread report on one GPU. It lies in mapped host memory, so looking for
/// a fault costs no copy.
struct Mailbox {
  Fault* fault;
  Device device;
  std::thread::id owner;  // A thread that has ended leaves its mailbox without an owner.
};

// These are never destroyed, since a kernel may write to a mailbox at any time.
std::mutex& mutex = *new std::mutex;
std::list<Mailbox>& mailboxes = *new std::list<Mailbox>;

struct Caller {
  std::thread::id self = std::this_thread::get_id();
  Fault on_cpu;
  int muted = 0;

  ~Caller() {
    const std::scoped_lock lock(mutex);
    for (Mailbox& box : mailboxes) {
      if (box.owner == self) box.owner = {};
    }
  }
};

thread_local Caller caller;

Fault& fault_of(Device device) {
  if (device.is_cpu()) return caller.on_cpu;
  const std::scoped_lock lock(mutex);
  for (const std::thread::id owner : {caller.self, std::thread::id{}}) {
    for (Mailbox& box : mailboxes) {
      if (box.device != device || box.owner != owner) continue;
      box.owner = caller.self;
      return *box.fault;
    }
  }
  auto* fault = new (runtime::allocate_mapped(device, sizeof(Fault))) Fault;
  mailboxes.push_back({fault, device, caller.self});
  return *fault;
}

void throw_if_raised(Fault& fault) {
  const std::atomic_ref state(fault.state);
  int expected = Fault::raised;
  if (state != expected || !state.compare_exchange_strong(expected, Fault::claimed)) return;
  const Fault seen = fault;
  state = Fault::clear;
  fail("{}: {}", seen.op, fmt::format(fmt::runtime(seen.message), seen.value, seen.limit));
}

}  // namespace

ErrorFlag error_flag(Device device, const char* op, const char* message) {
  return {caller.muted > 0 ? nullptr : &fault_of(device), op, message};
}

MutedErrorFlags::MutedErrorFlags() { ++caller.muted; }
MutedErrorFlags::~MutedErrorFlags() { --caller.muted; }

void throw_if_faulted(Device device, std::thread::id thread) {
  if (device.is_cpu()) return throw_if_raised(caller.on_cpu);
  const std::scoped_lock lock(mutex);
  for (const Mailbox& box : mailboxes) {
    // The fault of a thread that has ended goes to whoever waits next, so that it is not lost.
    const bool ours = box.owner == thread || box.owner == std::thread::id{};
    if (ours && box.device == device) throw_if_raised(*box.fault);
  }
}

}  // namespace fusel::kernels
