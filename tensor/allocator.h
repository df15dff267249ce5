#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

namespace fusel {

/// Where a CachingAllocator gets its memory. Streams are opaque handles here.
class Upstream {
 public:
  /// A point in a stream's queue.
  class Fence {
   public:
    virtual ~Fence() = default;
    virtual bool passed() const = 0;
    virtual void wait() = 0;
  };

  virtual ~Upstream() = default;
  /// Memory aligned to 256 bytes, or null if there is none.
  virtual void* allocate(std::size_t bytes, void* stream) = 0;
  /// Work queued on the stream that allocated `data` may still be using it.
  virtual void release(void* data, std::size_t bytes) noexcept = 0;
  virtual std::unique_ptr<Fence> fence(void* stream) = 0;
  /// Whether allocate() can succeed beyond the memory that exists, as the host's does. Running out
  /// is then no signal, so the cache is also emptied when it outgrows twice the most ever in use.
  virtual bool overcommits() const { return false; }
  /// For error messages.
  virtual std::string name() const = 0;
};

struct MemoryStats {
  std::size_t allocated_bytes = 0;  ///< in live allocations, each rounded up to 512
  std::size_t peak_allocated_bytes = 0;
  std::size_t reserved_bytes = 0;  ///< held from upstream, live or cached
  std::size_t peak_reserved_bytes = 0;
  std::int64_t allocations = 0;           ///< so far
  std::int64_t upstream_allocations = 0;  ///< so far: the calls of cudaMalloc, on a GPU
};

/// Best fit within a stream, with splitting and merging. Requests up to 1 MiB share 2 MiB segments,
/// those under 10 MiB share 20 MiB segments, and larger ones round to 2 MiB. Thread-safe.
class CachingAllocator {
 public:
  explicit CachingAllocator(std::shared_ptr<Upstream> upstream);
  ~CachingAllocator();

  /// Null for 0 bytes. Out of memory, it empties the cache, retries, and then throws OutOfMemory.
  void* allocate(std::size_t bytes, void* stream = nullptr);
  void deallocate(void* data);
  /// Says that `stream` uses the allocation too, so that once freed it waits for that stream.
  void record_stream(void* data, void* stream);
  /// Returns every wholly free segment to upstream.
  void empty_cache();
  /// While a stream is held, its free memory stays cached, as a CUDA graph needs.
  void hold(void* stream, bool held);

  MemoryStats stats() const;
  void reset_peak();
  /// Caps reserved_bytes. SIZE_MAX, the default, is no cap.
  void set_limit(std::size_t bytes);
  /// With caching off each allocation goes upstream at its exact size, for memory checkers.
  void set_caching(bool caching);
  /// Takes later segments from another source. Live ones go back to their own.
  void set_upstream(std::shared_ptr<Upstream> upstream);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace fusel
