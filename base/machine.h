// What this process may use of the machine.
#pragma once

#include <cstdint>
#include <string>

namespace gradpool {

// The machine's memory, or the limit of this process's cgroup if that is lower. `root` has the
// folders proc and sys.
uint64_t UsableMemory(const std::string& root = "");

// The cores that this process may run on.
int UsableCores();

// Raises the soft limit on descriptors, usually 1024, since a worker takes up to four.
void AllowAllDescriptors();

}  // namespace gradpool
