#pragma once

#include <cstddef>

namespace gradpool {

inline constexpr size_t kCacheLine = 64;

// Starts to load the cache line at `address`, which need not be valid.
inline void PrefetchLine(const void* address) {
  __builtin_prefetch(address);
  // g++ takes a function that only prefetches for one with no effect, and drops the calls to it.
  asm volatile("");
}

// The same for every line that `bytes` bytes lie in. Requires at least one.
inline void PrefetchBytes(const std::byte* start, size_t bytes) {
  for (size_t at = 0; at < bytes; at += kCacheLine) PrefetchLine(start + at);
  PrefetchLine(start + bytes - 1);
}

}  // namespace gradpool
