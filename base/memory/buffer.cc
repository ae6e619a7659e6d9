#include "base/memory/buffer.h"

#include <malloc.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <new>
#include <vector>

#include "absl/base/config.h"
#include "base/system/machine.h"
#include "base/threads/clock.h"
#include "base/threads/mutex.h"

namespace gradpool {
namespace {

constexpr size_t kSmallestPooled = size_t{64} << 10;
// How far the pool may grow past the most memory that was ever in use at once.
constexpr size_t kSlack = size_t{64} << 20;
constexpr absl::Duration kTrimEvery = absl::Seconds(10);

class Pool {
 public:
  std::byte* Acquire(size_t size) {
    std::vector<Block> evicted;
    {
      MutexLock lock(mu_);
      // The newest is the likeliest to be in a cache.
      const auto match = std::find_if(idle_.rbegin(), idle_.rend(),
                                      [&](const Block& block) { return block.size == size; });
      used_bytes_ += size;
      peak_bytes_ = std::max(peak_bytes_, used_bytes_);
      if (match != idle_.rend()) {
        std::byte* data = match->data;
        idle_.erase(std::next(match).base());
        idle_bytes_ -= size;
        return data;
      }
      while (used_bytes_ + idle_bytes_ > peak_bytes_ + kSlack) evicted.push_back(PopOldest());
    }
    Unmap(evicted);
    void* data = Map(size);
    if (data == MAP_FAILED) {
      ReleaseIdle();
      data = Map(size);
    }
    if (data == MAP_FAILED) {
      MutexLock lock(mu_);
      peak_bytes_ = used_bytes_ -= size;
      throw std::bad_alloc();
    }
    if (size >= kHugePageBytes) madvise(data, size, MADV_HUGEPAGE);
    return static_cast<std::byte*>(data);
  }

  void Release(std::byte* data, size_t size) {
    MutexLock lock(mu_);
    idle_.push_back({data, size, trims_});
    used_bytes_ -= size;
    idle_bytes_ += size;
  }

  void Trim() {
    std::vector<Block> evicted;
    {
      MutexLock lock(mu_);
      if (MonotonicNow() < next_trim_) return;
      next_trim_ = MonotonicNow() + kTrimEvery;
      while (!idle_.empty() && idle_.front().idle_since < trims_) evicted.push_back(PopOldest());
      ++trims_;
      peak_bytes_ = std::min(peak_bytes_, used_bytes_ + idle_bytes_);
    }
    Unmap(evicted);
  }

 private:
  struct Block {
    std::byte* data;
    size_t size;
    uint64_t idle_since;  // In calls of Trim.
  };

  static void* Map(size_t size) {
    const size_t slack = size >= kHugePageBytes ? kHugePageBytes : 0;
    void* const mapped =
        mmap(nullptr, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED || slack == 0) return mapped;
    const size_t before = -reinterpret_cast<uintptr_t>(mapped) % kHugePageBytes;
    std::byte* const data = static_cast<std::byte*>(mapped) + before;
    if (before > 0) munmap(mapped, before);
    munmap(data + size, slack - before);
    return data;
  }

  void ReleaseIdle() {
    MutexLock lock(mu_);
    while (!idle_.empty()) {
      const Block block = PopOldest();
      munmap(block.data, block.size);
    }
  }

  static void Unmap(const std::vector<Block>& blocks) {
    for (const Block& block : blocks) munmap(block.data, block.size);
  }

  Block PopOldest() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    const Block block = idle_.front();
    idle_.pop_front();
    idle_bytes_ -= block.size;
    return block;
  }

  Mutex mu_;
  std::deque<Block> idle_ ABSL_GUARDED_BY(mu_);
  size_t idle_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  size_t used_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  size_t peak_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t trims_ ABSL_GUARDED_BY(mu_) = 0;
  absl::Time next_trim_ ABSL_GUARDED_BY(mu_);
};

Pool& ThePool() {
  // Never destroyed: gRPC may release a buffer while the process exits.
  static Pool* const pool = new Pool;
  return *pool;
}

}  // namespace

size_t SizeClass(size_t bytes) {
  const size_t unit = std::max(std::bit_floor(bytes) / 16, kSystemPageBytes);
  return (bytes + unit - 1) / unit * unit;
}

std::shared_ptr<std::byte> AllocateBuffer(size_t bytes) {
#ifdef ABSL_HAVE_ADDRESS_SANITIZER
  // The sanitizer guards only what malloc gives, and to the byte only if nothing pads it.
  void* exact = nullptr;
  if (posix_memalign(&exact, kBufferAlignment, bytes) != 0) throw std::bad_alloc();
  return {static_cast<std::byte*>(exact), std::free};
#endif
  if (bytes < kSmallestPooled) {
    // One allocation holds the reference count and the bytes.
    size_t room = bytes + kBufferAlignment;
    auto block = std::make_shared_for_overwrite<std::byte[]>(room);
    void* start = block.get();
    std::align(kBufferAlignment, bytes, start, room);
    return {std::move(block), static_cast<std::byte*>(start)};
  }
  const size_t size = SizeClass(bytes);
  return {ThePool().Acquire(size), [size](std::byte* data) { ThePool().Release(data, size); }};
}

void TrimBufferPool() { ThePool().Trim(); }

void KeepFreedHeapMemory() {
#ifdef __GLIBC__
  mallopt(M_TRIM_THRESHOLD, 256 << 20);
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TOP_PAD, 16 << 20);
#endif
}

void ShareHeaps() {
#ifdef __GLIBC__
  constexpr int kCoresToAHeap = 4;
  mallopt(M_ARENA_MAX, std::max(1, UsableCores() / kCoresToAHeap));
#endif
}

}  // namespace gradpool
