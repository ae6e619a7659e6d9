// Hashes of ids.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gradpool {

// SplitMix64's finaliser: a bijection in which every bit of the input moves every bit of the
// output. Initial values and the parts of an export depend on it, so it must never change.
constexpr uint64_t Scramble(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

// For hash tables. Its keys are drawn once for each process, so nobody can choose ids that collide.
// They decide where entries lie, and never a result.
class IdHash {
 public:
  IdHash();
  uint64_t operator()(int64_t id) const { return Scramble(Scramble(id ^ inner_) + outer_); }

 private:
  uint64_t inner_, outer_;
};

}  // namespace gradpool
