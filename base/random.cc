#include "base/random.h"

#include <random>

#include "absl/strings/str_format.h"

namespace gradpool {

uint64_t RandomId() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>(1)(device);
}

std::string RandomWord() { return absl::StrFormat("%016x%016x", RandomId(), RandomId()); }

}  // namespace gradpool
