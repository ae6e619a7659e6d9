// What this process may use of the machine.
#pragma once

#include <cstdint>

namespace gradpool {

// The machine's memory, or the limit of this process's cgroup if that is lower.
uint64_t UsableMemory();

// The cores that this process may run on.
int UsableCores();

}  // namespace gradpool
