#pragma once

#include <cstddef>

namespace gradpool {

inline constexpr size_t kCacheLine = 64;
// How far ahead a loop over several arrays fetches each. The hardware alone stops at the end of
// every page, and loses track of an array while the loop is busy with the others.
inline constexpr size_t kPrefetchBytes = 2048;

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
