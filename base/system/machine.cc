#include "base/system/machine.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "absl/strings/str_split.h"

namespace gradpool {
namespace {

using Path = std::filesystem::path;

// The folders of this process's cgroup and of those above it, in both versions of cgroups.
std::vector<Path> GroupsFor(const std::string& controller, const std::string& root) {
  std::vector<Path> folders;
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() < 3) continue;
    const std::vector<std::string> controllers = absl::StrSplit(fields[1], ',');
    Path mount = root + "/sys/fs/cgroup";
    if (!fields[1].empty()) {
      if (std::ranges::find(controllers, controller) == controllers.end()) continue;
      mount /= controller;
    }
    for (Path group = Path(fields[2]).relative_path();; group = group.parent_path()) {
      folders.push_back(mount / group);
      if (group.empty()) break;
    }
  }
  return folders;
}

}  // namespace

// Here and below, a file that is missing or says "max" sets no limit.
uint64_t UsableMemory(const std::string& root) {
  uint64_t memory = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  for (const Path& group : GroupsFor("memory", root)) {
    for (const char* file : {"memory.max", "memory.limit_in_bytes"}) {
      if (uint64_t limit = 0; std::ifstream(group / file) >> limit)
        memory = std::min(memory, limit);
    }
  }
  return memory;
}

int UsableCores(const std::string& root) {
  cpu_set_t allowed;
  int64_t cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                      ? CPU_COUNT(&allowed)
                      : sysconf(_SC_NPROCESSORS_ONLN);
  for (const Path& group : GroupsFor("cpu", root)) {
    int64_t quota = 0;
    int64_t period = 0;
    if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
      std::ifstream(group / "cpu.cfs_quota_us") >> quota;
      std::ifstream(group / "cpu.cfs_period_us") >> period;
    }
    if (quota > 0 && period > 0) cores = std::min(cores, (quota + period - 1) / period);
  }
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

// The lowest number that is free is always the next to be given.
bool HasDescriptorsToSpare(int newest) { return newest < DescriptorLimit() / 2; }

int64_t DescriptorLimit() {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  return static_cast<int64_t>(std::min<rlim_t>(limit.rlim_cur, INT64_MAX));
}

void AllowAllDescriptors() {
  rlimit limit = {};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace gradpool
