#pragma once

#include <cstdint>

namespace gradpool {

// 64 bits from the system, never all zero. Thread-safe.
uint64_t RandomId();

}  // namespace gradpool
