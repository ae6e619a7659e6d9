// What this process may use of the machine.
#pragma once

#include <cstdint>
#include <string>

namespace gradpool {

// The machine's memory, or the limit of this process's cgroup if that is lower. `root` has the
// folders proc and sys.
uint64_t UsableMemory(const std::string& root = "");

// The cores that this process may run on, or its cgroup's CPU quota, rounded up, if that is lower.
int UsableCores(const std::string& root = "");

// How many descriptors it may have open.
int64_t DescriptorLimit();
// Whether half of them are still free, given the one that was opened last. Pipes and
// shortcuts, which calls can do without, leave that half to gRPC and the rest of the process.
bool HasDescriptorsToSpare(int newest);

// Raises the soft limit on descriptors, usually 1024, since a worker takes several.
void AllowAllDescriptors();

}  // namespace gradpool
