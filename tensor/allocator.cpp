#include <fusel/tensor/allocator.h>
#include <fusel/tensor/detail/fail.h>

#include <algorithm>
#include <limits>
#include <map>
#include <mutex>
#include <set>
#include <tuple>
#include <vector>

namespace fusel {
namespace {

// The sizes are those of PyTorch's allocator.
constexpr std::size_t mib = std::size_t{1} << 20;
constexpr std::size_t granule = 512;
constexpr std::size_t unlimited = std::numeric_limits<std::size_t>::max();

std::size_t round_up(std::size_t bytes, std::size_t unit) {
  return (bytes + unit - 1) / unit * unit;
}

// Small regions have segments of their own, so that a long-lived scalar pins no large one.
bool is_small(std::size_t bytes) { return bytes <= mib; }

std::size_t segment_size(std::size_t bytes) {
  if (is_small(bytes)) return 2 * mib;
  return bytes < 10 * mib ? 20 * mib : round_up(bytes, 2 * mib);
}

struct Segment {
  std::shared_ptr<Upstream> source;
  std::size_t bytes;
  void* stream;
  bool small;
  bool cached;
};

struct Region {
  std::shared_ptr<const Segment> segment;
  std::size_t bytes = 0;
  enum class Use : std::uint8_t { free, live, draining } use = Use::free;
  std::vector<void*> other_streams{};
  std::vector<std::unique_ptr<Upstream::Fence>> fences{};  // while draining
};

}  // namespace

struct CachingAllocator::State {
  using Regions = std::map<std::byte*, Region>;  // by address, so neighbours are adjacent
  using At = Regions::iterator;
  using Key = std::tuple<void*, bool, std::size_t, std::byte*>;  // stream, small, bytes, address

  std::recursive_mutex mutex;  // an upstream that collects garbage frees as it allocates
  std::shared_ptr<Upstream> upstream;
  Regions regions;
  std::set<Key> free;
  std::vector<At> draining;
  std::set<void*> held;
  MemoryStats stats;
  std::size_t most_ever_allocated = 0;
  std::size_t limit = unlimited;
  bool caching = true;

  static Key key(At at) {
    return {at->second.segment->stream, at->second.segment->small, at->second.bytes, at->first};
  }

  bool caches(void* stream) const { return caching || held.contains(stream); }

  At find_live(const char* op, void* data) {
    const auto at = regions.find(static_cast<std::byte*>(data));
    if (at == regions.end() || at->second.use != Region::Use::live) {
      fail("{}: {} is not a live allocation", op, data);
    }
    return at;
  }

  At best_fit(std::size_t bytes, void* stream) {
    const auto fit = free.lower_bound({stream, is_small(bytes), bytes, nullptr});
    if (fit == free.end() || std::get<0>(*fit) != stream || std::get<1>(*fit) != is_small(bytes)) {
      return regions.end();
    }
    const auto at = regions.find(std::get<3>(*fit));
    free.erase(fit);
    return at;
  }

  At add_segment(std::size_t bytes, bool small, void* stream) {
    if (bytes > limit || stats.reserved_bytes > limit - bytes) return regions.end();
    auto* data = static_cast<std::byte*>(upstream->allocate(bytes, stream));
    if (data == nullptr) return regions.end();
    ++stats.upstream_allocations;
    stats.reserved_bytes += bytes;
    stats.peak_reserved_bytes = std::max(stats.peak_reserved_bytes, stats.reserved_bytes);
    auto segment =
        std::make_shared<Segment>(Segment{upstream, bytes, stream, small, caches(stream)});
    return regions.emplace(data, Region{std::move(segment), bytes}).first;
  }

  void release_segment(At at) {
    const Segment& segment = *at->second.segment;
    segment.source->release(at->first, segment.bytes);
    stats.reserved_bytes -= segment.bytes;
    regions.erase(at);
  }

  At obtain(std::size_t requested, void* stream) {
    const std::size_t bytes = round_up(requested, granule);
    const bool cached = caches(stream);
    const auto reuse = [&] { return cached ? best_fit(bytes, stream) : regions.end(); };
    collect(/*wait=*/false);
    if (const auto at = reuse(); at != regions.end()) return at;

    if (upstream->overcommits() && stats.reserved_bytes > 2 * most_ever_allocated + 64 * mib) {
      empty_cache();
    }
    const std::size_t usual = cached ? segment_size(bytes) : requested;
    if (const auto at = add_segment(usual, is_small(bytes), stream); at != regions.end()) return at;

    // The last try asks for no more than it needs.
    empty_cache();
    if (const auto at = reuse(); at != regions.end()) return at;
    return add_segment(cached ? bytes : requested, is_small(bytes), stream);
  }

  void split(At at, std::size_t bytes) {
    Region& region = at->second;
    if (region.bytes <= bytes) return;
    free.insert(key(regions.emplace_hint(std::next(at), at->first + bytes,
                                         Region{region.segment, region.bytes - bytes})));
    region.bytes = bytes;
  }

  void recycle(At at) {
    if (!at->second.segment->cached) return release_segment(at);
    const auto mergeable = [&](At other) {
      return other->second.use == Region::Use::free && other->second.segment == at->second.segment;
    };
    if (const auto next = std::next(at); next != regions.end() && mergeable(next)) {
      free.erase(key(next));
      at->second.bytes += next->second.bytes;
      regions.erase(next);
    }
    if (at != regions.begin() && mergeable(std::prev(at))) {
      const auto previous = std::prev(at);
      free.erase(key(previous));
      previous->second.bytes += at->second.bytes;
      regions.erase(at);
      at = previous;
    }
    at->second.use = Region::Use::free;
    free.insert(key(at));
  }

  /// Recycles the regions that other streams have finished with.
  void collect(bool wait) {
    for (std::size_t i = draining.size(); i-- > 0;) {
      const auto at = draining[i];
      std::erase_if(at->second.fences, [&](const auto& fence) {
        if (wait) fence->wait();
        return wait || fence->passed();
      });
      if (!at->second.fences.empty()) continue;
      draining[i] = draining.back();
      draining.pop_back();
      recycle(at);
    }
  }

  void empty_cache() {
    collect(/*wait=*/true);
    std::erase_if(free, [&](const Key& entry) {
      const auto at = regions.find(std::get<3>(entry));
      const Segment& segment = *at->second.segment;
      if (at->second.bytes < segment.bytes || held.contains(segment.stream)) return false;
      release_segment(at);
      return true;
    });
  }

  [[noreturn]] void out_of_memory(std::size_t bytes) const {
    fail<OutOfMemory>(
        "allocate: {} is out of memory: asked for {} with {} allocated and {} reserved{}",
        upstream->name(), format_bytes(bytes), format_bytes(stats.allocated_bytes),
        format_bytes(stats.reserved_bytes),
        limit == unlimited ? "" : " under a limit of " + format_bytes(limit));
  }
};

CachingAllocator::CachingAllocator(std::shared_ptr<Upstream> upstream)
    : state_(std::make_unique<State>()) {
  set_upstream(std::move(upstream));
}

CachingAllocator::~CachingAllocator() {
  const Segment* previous = nullptr;
  for (const auto& [data, region] : state_->regions) {
    if (region.segment.get() != previous)
      region.segment->source->release(data, region.segment->bytes);
    previous = region.segment.get();
  }
}

void* CachingAllocator::allocate(std::size_t bytes, void* stream) {
  if (bytes == 0) return nullptr;
  State& s = *state_;
  const std::scoped_lock lock(s.mutex);
  const auto at = bytes < unlimited / 2 ? s.obtain(bytes, stream) : s.regions.end();
  if (at == s.regions.end()) s.out_of_memory(bytes);
  s.split(at, round_up(bytes, granule));
  at->second.use = Region::Use::live;
  ++s.stats.allocations;
  s.stats.allocated_bytes += round_up(bytes, granule);
  s.stats.peak_allocated_bytes = std::max(s.stats.peak_allocated_bytes, s.stats.allocated_bytes);
  s.most_ever_allocated = std::max(s.most_ever_allocated, s.stats.allocated_bytes);
  return at->first;
}

void CachingAllocator::deallocate(void* data) {
  if (data == nullptr) return;
  State& s = *state_;
  const std::scoped_lock lock(s.mutex);
  const auto at = s.find_live("deallocate", data);
  Region& region = at->second;
  s.stats.allocated_bytes -= round_up(region.bytes, granule);
  if (region.other_streams.empty()) return s.recycle(at);

  region.use = Region::Use::draining;
  for (void* stream : std::exchange(region.other_streams, {})) {
    region.fences.push_back(region.segment->source->fence(stream));
  }
  s.draining.push_back(at);
}

void CachingAllocator::record_stream(void* data, void* stream) {
  if (data == nullptr) return;
  const std::scoped_lock lock(state_->mutex);
  Region& region = state_->find_live("record_stream", data)->second;
  if (stream != region.segment->stream && std::ranges::count(region.other_streams, stream) == 0) {
    region.other_streams.push_back(stream);
  }
}

void CachingAllocator::empty_cache() {
  const std::scoped_lock lock(state_->mutex);
  state_->empty_cache();
}

void CachingAllocator::hold(void* stream, bool held) {
  const std::scoped_lock lock(state_->mutex);
  state_->held.erase(stream);
  if (held) state_->held.insert(stream);
}

MemoryStats CachingAllocator::stats() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->stats;
}

void CachingAllocator::reset_peak() {
  const std::scoped_lock lock(state_->mutex);
  state_->stats.peak_allocated_bytes = state_->stats.allocated_bytes;
  state_->stats.peak_reserved_bytes = state_->stats.reserved_bytes;
}

void CachingAllocator::set_limit(std::size_t bytes) {
  const std::scoped_lock lock(state_->mutex);
  state_->limit = bytes;
  if (state_->stats.reserved_bytes > bytes) state_->empty_cache();
}

void CachingAllocator::set_caching(bool caching) {
  const std::scoped_lock lock(state_->mutex);
  state_->caching = caching;
  if (!caching) state_->empty_cache();
}

void CachingAllocator::set_upstream(std::shared_ptr<Upstream> upstream) {
  if (!upstream) fail("CachingAllocator: the upstream is null");
  const std::scoped_lock lock(state_->mutex);
  state_->empty_cache();
  state_->upstream = std::move(upstream);
}

}  // namespace fusel
