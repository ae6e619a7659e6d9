// Hashes of ids.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/scramble.h"

namespace gradpool {

// The same in every process, and unrelated to an id's shard. The parts of an export are ranges of
// it.
constexpr uint64_t FixedHash(int64_t id) { return Scramble(id ^ 0x506172744F664964); }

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
