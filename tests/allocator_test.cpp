#include "support.h"

#include <bit>
#include <map>
#include <random>
#include <thread>

namespace fusel::test {
namespace {

constexpr std::size_t mib = 1 << 20;

std::uintptr_t number(void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }
void* pointer(std::uintptr_t number) { return std::bit_cast<void*>(number); }

/// Hands out addresses that are never touched, back to back, so a merge across segments would show.
/// A stream has a count of the work queued on it and of the work done.
struct FakeUpstream : Upstream {
  struct Progress {
    int queued = 0, done = 0;
  };

  struct FakeFence : Fence {
    explicit FakeFence(Progress& stream) : stream(stream), position(stream.queued) {}
    bool passed() const override { return stream.done >= position; }
    void wait() override { stream.done = std::max(stream.done, position); }
    Progress& stream;
    int position;
  };

  void* allocate(std::size_t bytes, void* stream) override {
    if (held + bytes > capacity) return nullptr;
    held += bytes;
    segments[next] = {bytes, stream};
    return pointer(std::exchange(next, next + bytes));
  }
  void release(void* data, std::size_t bytes) noexcept override {
    EXPECT_EQ(segments[number(data)].first, bytes);
    segments.erase(number(data));
    held -= bytes;
  }
  std::unique_ptr<Fence> fence(void* stream) override {
    return std::make_unique<FakeFence>(streams[stream]);
  }
  bool overcommits() const override { return overcommitting; }
  std::string name() const override { return "fake"; }

  std::size_t capacity = SIZE_MAX / 2, held = 0;
  bool overcommitting = false;
  std::uintptr_t next = 4096;
  std::map<std::uintptr_t, std::pair<std::size_t, void*>> segments;
  std::map<void*, Progress> streams;
};

struct Allocator : testing::Test {
  std::shared_ptr<FakeUpstream> upstream = std::make_shared<FakeUpstream>();
  CachingAllocator allocator{upstream};
};

TEST_F(Allocator, AHeldStreamKeepsItsFreeMemory) {
  allocator.set_caching(false);
  allocator.hold(pointer(7), true);
  for (const int stream : {7, 8}) allocator.deallocate(allocator.allocate(mib, pointer(stream)));
  allocator.empty_cache();
  EXPECT_EQ(upstream->held, 2 * mib);
  allocator.hold(pointer(7), false);
  allocator.empty_cache();
  EXPECT_EQ(upstream->held, 0);
}

/// What a trace believes of the allocator, checked at each step.
class Model {
 public:
  Model(CachingAllocator& allocator, FakeUpstream& upstream)
      : allocator_(allocator), upstream_(upstream) {}

  void allocate(std::size_t bytes, void* stream) {
    const std::uintptr_t at = number(allocator_.allocate(bytes, stream));
    const Use use{at, at + (bytes + 511) / 512 * 512};
    const auto& [base, segment] = *std::prev(upstream_.segments.upper_bound(at));
    EXPECT_LE(use.end, base + segment.first);
    EXPECT_EQ(segment.second, stream);
    std::erase_if(freed_,
                  [&](const Use& old) { return upstream_.streams[old.other].done >= old.until; });
    for (const auto* list : {&live_, &freed_}) {
      for (const Use& old : *list) EXPECT_TRUE(use.end <= old.begin || old.end <= use.begin);
    }
    live_.push_back(use);
    live_.back().own = stream;
    peak_ = std::max(peak_, allocated_ += use.end - use.begin);
  }

  void free(std::size_t which, void* also_used_by) {
    Use use = live_[which];
    live_.erase(live_.begin() + static_cast<std::ptrdiff_t>(which));
    allocator_.record_stream(pointer(use.begin), use.other = also_used_by);
    use.until = ++upstream_.streams[also_used_by].queued;
    allocator_.deallocate(pointer(use.begin));
    allocated_ -= use.end - use.begin;
    if (use.other != use.own) freed_.push_back(use);
  }

  void check_statistics() const {
    const MemoryStats stats = allocator_.stats();
    EXPECT_EQ(stats.allocated_bytes, allocated_);
    EXPECT_EQ(stats.peak_allocated_bytes, peak_);
    EXPECT_EQ(stats.reserved_bytes, upstream_.held);
  }

  std::size_t live() const { return live_.size(); }

 private:
  struct Use {
    std::uintptr_t begin, end;
    void *own = nullptr, *other = nullptr;
    int until = 0;
  };

  CachingAllocator& allocator_;
  FakeUpstream& upstream_;
  std::vector<Use> live_, freed_;
  std::size_t allocated_ = 0, peak_ = 0;
};

TEST(AllocatorTrace, KeepsItsInvariants) {
  int refusals = 0;
  for (int seed = 0; seed < 20 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto upstream = std::make_shared<FakeUpstream>();
    if (seed % 2 == 1) upstream->capacity = 150 * mib;
    CachingAllocator allocator(upstream);
    Model model(allocator, *upstream);
    for (int step = 0; step < 2000; ++step) {
      void* stream = pointer(random() % 3);
      const auto action = random() % 100;
      if (action < 48) {
        try {
          model.allocate(1 + random() % (std::size_t{1} << (8 + random() % 18)), stream);
        } catch (const OutOfMemory&) {
          ++refusals;
        }
      } else if (action < 94 && model.live() > 0) {
        model.free(random() % model.live(), stream);
      } else if (action < 99) {
        upstream->streams[stream].done = upstream->streams[stream].queued;
      } else {
        allocator.empty_cache();
      }
      model.check_statistics();
    }
    // Only a segment that has merged back into one block can be released.
    while (model.live() > 0) model.free(0, nullptr);
    allocator.empty_cache();
    EXPECT_EQ(upstream->held, 0);
  }
  EXPECT_GT(refusals, 0);
}

TEST_F(Allocator, SharesSegmentsBySize) {
  for (const auto& [bytes, reserved] : {std::pair<std::size_t, std::size_t>{1, 2},
                                        {mib, 2},
                                        {mib + 1, 22},
                                        {9 * mib, 22},
                                        {11 * mib, 34}}) {
    allocator.allocate(bytes);
    EXPECT_EQ(upstream->held, reserved * mib) << bytes;
  }
}

TEST_F(Allocator, TakesTheBestFit) {
  void *large = allocator.allocate(40 * mib), *snug = allocator.allocate(14 * mib);
  allocator.deallocate(large);
  allocator.deallocate(snug);
  EXPECT_EQ(allocator.allocate(13 * mib), snug);
  EXPECT_EQ(allocator.allocate(13 * mib), large);
  EXPECT_EQ(allocator.stats().upstream_allocations, 2);
}

TEST_F(Allocator, ReusesMemoryOnceOtherStreamsAreDone) {
  void *data = allocator.allocate(12 * mib), *other = pointer(1);
  allocator.record_stream(data, other);
  upstream->streams[other].queued = 1;
  allocator.deallocate(data);
  EXPECT_NE(allocator.allocate(12 * mib), data);
  upstream->streams[other].done = 1;
  EXPECT_EQ(allocator.allocate(12 * mib), data);
}

TEST_F(Allocator, EmptiesTheCacheBeforeGivingUp) {
  upstream->capacity = 50 * mib;
  allocator.deallocate(allocator.allocate(30 * mib));
  void* data = allocator.allocate(40 * mib);
  EXPECT_TRUE(throws([&] { allocator.allocate(20 * mib); }, {"fake", "20.0 MiB", "40.0 MiB"}));
  allocator.deallocate(data);
  allocator.set_limit(16 * mib);
  EXPECT_TRUE(throws([&] { allocator.allocate(20 * mib); }, {"limit of 16.0 MiB"}));
  EXPECT_NE(allocator.allocate(2 * mib), nullptr);
  EXPECT_THROW(allocator.allocate(SIZE_MAX), OutOfMemory);
}

TEST_F(Allocator, CacheStaysBoundedWhereMemoryNeverRunsOut) {
  upstream->overcommitting = true;
  for (std::size_t size = 10; size <= 200; size += 2)
    allocator.deallocate(allocator.allocate(size * mib));
  EXPECT_LT(allocator.stats().peak_reserved_bytes, 700 * mib);
}

TEST_F(Allocator, CanBeBypassed) {
  allocator.set_caching(false);
  void* data = allocator.allocate(1001);
  EXPECT_EQ(upstream->held, 1001);
  allocator.deallocate(data);
  EXPECT_EQ(upstream->held, 0);
  EXPECT_TRUE(throws([&] { allocator.deallocate(data); }, {"not a live allocation"}));
}

TEST_F(Allocator, ServesManyThreads) {
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (std::size_t i = 1; i <= 5000; ++i) allocator.deallocate(allocator.allocate(i * 997));
    });
  }
  threads.clear();
  EXPECT_EQ(allocator.stats().allocations, 20000);
  EXPECT_EQ(allocator.stats().allocated_bytes, 0);
}

}  // namespace
}  // namespace fusel::test
