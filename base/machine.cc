#include "base/machine.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <string>

namespace gradpool {
namespace {

// The lowest limit from a cgroup up to its root. A file that is missing or says "max" sets none.
uint64_t LowestLimit(const std::filesystem::path& root, std::filesystem::path group,
                     const char* file) {
  uint64_t lowest = UINT64_MAX;
  for (group = group.relative_path();; group = group.parent_path()) {
    uint64_t limit = 0;
    if (std::ifstream(root / group / file) >> limit) lowest = std::min(lowest, limit);
    if (group.empty()) return lowest;
  }
}

}  // namespace

uint64_t UsableMemory(const std::string& root) {
  uint64_t memory = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::string group = line.substr(line.find(':', line.find(':') + 1) + 1);
    if (line.starts_with("0::")) {
      memory = std::min(memory, LowestLimit(root + "/sys/fs/cgroup", group, "memory.max"));
    } else if (line.find(":memory:") != std::string::npos) {
      memory = std::min(
          memory, LowestLimit(root + "/sys/fs/cgroup/memory", group, "memory.limit_in_bytes"));
    }
  }
  return memory;
}

int UsableCores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
  return std::max(1, static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN)));
}

void AllowAllDescriptors() {
  rlimit limit = {};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace gradpool
