#pragma once

#include <fusel/tensor/device.h>

#include <chrono>
#include <memory>

namespace fusel {

class Event;

/// A queue of work on one device. Ops, allocations and backward() use the calling thread's current
/// stream. The CPU has one stream, whose work is done when the call returns.
class Stream {
 public:
  /// One of a pool of 32 streams of the device, handed out in turn.
  explicit Stream(Device device);
  /// A cudaStream_t that the caller keeps alive; null is the default stream.
  Stream(Device device, void* handle) : device_(device), handle_(handle) {}

  Device device() const { return device_; }
  void* handle() const { return handle_; }

  /// Waits for the work queued so far, and throws if a kernel of this thread has met a bad index.
  void synchronize() const;
  /// Makes later work on this stream wait, without blocking the host.
  void wait(const Event& event) const;
  void wait(Stream other) const;

  friend bool operator==(Stream, Stream) = default;

 private:
  Device device_;
  void* handle_ = nullptr;
};

Stream current_stream(Device device);

/// Makes a stream the current one of its device, for this thread and scope.
class StreamGuard {
 public:
  explicit StreamGuard(Stream stream);
  ~StreamGuard();
  StreamGuard(const StreamGuard&) = delete;
  StreamGuard& operator=(const StreamGuard&) = delete;

 private:
  friend Stream current_stream(Device device);
  Stream stream_;
  const StreamGuard* outer_;
};

/// The point that a stream's queue had reached when the event was made.
class Event {
 public:
  explicit Event(Stream stream);

  bool done() const;
  void synchronize() const;

 private:
  friend class Stream;
  friend double elapsed_ms(const Event& start, const Event& end);
  Device device_;
  std::shared_ptr<void> handle_;  // It is null on the CPU, where time_ serves.
  std::chrono::steady_clock::time_point time_;
};

/// Waits for both events, which must be of one device.
double elapsed_ms(const Event& start, const Event& end);

/// Waits for all the device's streams, and throws if a kernel of this thread has met a bad index.
void synchronize(Device device);

}  // namespace fusel
