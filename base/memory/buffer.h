#pragma once

#include <cstddef>
#include <memory>

namespace gradpool {

inline constexpr size_t kBufferAlignment = 64;
inline constexpr size_t kSystemPageBytes = 4096;
// Buffers of this size and more begin on a huge page, and ask the system for such pages.
inline constexpr size_t kHugePageBytes = size_t{2} << 20;

// Rounds up to whole pages and to one of sixteen sizes an octave, so that buffers of nearly one
// size can stand in for each other.
size_t SizeClass(size_t bytes);

// Uninitialised memory, aligned to kBufferAlignment. Large buffers come from a process-wide pool,
// so that a steady workload faults in no new pages. Throws std::bad_alloc. Thread-safe.
std::shared_ptr<std::byte> AllocateBuffer(size_t bytes);

// Gives the system the pooled buffers that have lain unused for a while. Call it now and then.
void TrimBufferPool();

// Stops glibc from returning freed memory to the kernel at once. gRPC allocates its receive
// buffers anew for every message, and would otherwise fault them in again each round.
void KeepFreedHeapMemory();

// Has threads share heaps. Each of glibc's would otherwise keep as much as the largest call that
// its thread has handled. Call it before any thread starts.
void ShareHeaps();

}  // namespace gradpool
