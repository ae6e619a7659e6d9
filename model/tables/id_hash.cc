#include "model/tables/id_hash.h"

#include <random>

namespace gradpool {
namespace {

uint64_t RandomKey() {
  std::random_device device;
  return uint64_t{device()} << 32 | device();
}

}  // namespace

IdHash::IdHash() {
  static const uint64_t inner = RandomKey();
  static const uint64_t outer = RandomKey();
  inner_ = inner;
  outer_ = outer;
}

}  // namespace gradpool
