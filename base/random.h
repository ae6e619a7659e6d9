#pragma once

#include <cstdint>
#include <string>

namespace gradpool {

// 64 bits from the system, never all zero. Thread-safe.
uint64_t RandomId();
// 128 such bits, in hexadecimal.
std::string RandomWord();

}  // namespace gradpool
