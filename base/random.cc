#include "base/random.h"

#include <random>

namespace gradpool {

uint64_t RandomId() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>(1)(device);
}

}  // namespace gradpool
