#pragma once
// How a kernel reports a bad value. A device-side assert would destroy the CUDA context, so the
// kernel carries on without it, and the next call of the same thread that waits for the device
// throws.

#include <fusel/tensor/backend/portable.h>
#include <fusel/tensor/device.h>

#include <thread>

namespace fusel::kernels {

struct Fault {
  enum State : int { clear, claimed, raised };  // NOLINT(performance-enum-size): for atomicCAS
  int state = clear;
  const char* op = nullptr;
  const char* message = nullptr;
  double value = 0;
  Index limit = 0;
};

/// One thing that a kernel may complain of. Both strings are static, and only the host reads them.
struct ErrorFlag {
  Fault* fault;  // Null mutes the flag.
  const char* op;
  const char* message;  // This formats the value, and then the limit if it has a use for that.

  /// The first complaint wins.
  FUSEL_HD void raise(double value, Index limit = 0) const {
    if (fault == nullptr) return;
#ifdef __CUDA_ARCH__
    if (atomicCAS(&fault->state, Fault::clear, Fault::claimed) != Fault::clear) return;
#else
    if (!__sync_bool_compare_and_swap(&fault->state, Fault::clear, Fault::claimed)) return;
#endif
    fault->op = op;
    fault->message = message;
    fault->value = value;
    fault->limit = limit;
#ifdef __CUDA_ARCH__
    __threadfence_system();
    *static_cast<volatile int*>(&fault->state) = Fault::raised;
#else
    __atomic_store_n(&fault->state, Fault::raised, __ATOMIC_RELEASE);
#endif
  }
};

ErrorFlag error_flag(Device device, const char* op, const char* message);

/// Mutes the flags that this thread makes while it lives. A backward pass meets the forward's
/// bad values again, perhaps on another thread, where a later and healthy call would throw them.
class MutedErrorFlags {
 public:
  MutedErrorFlags();
  ~MutedErrorFlags();
  MutedErrorFlags(const MutedErrorFlags&) = delete;
  MutedErrorFlags& operator=(const MutedErrorFlags&) = delete;
};

/// Throws the pending fault of a thread's kernels on this device, if there is one, and clears it.
void throw_if_faulted(Device device, std::thread::id thread = std::this_thread::get_id());

}  // namespace fusel::kernels
