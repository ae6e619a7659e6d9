#pragma once

#include <cstdint>

namespace gradpool {

// SplitMix64's finaliser: a bijection in which every bit of the input moves every bit of the
// output. Initial values, shards and the parts of an export depend on it, so it must never change.
constexpr uint64_t Scramble(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

}  // namespace gradpool
