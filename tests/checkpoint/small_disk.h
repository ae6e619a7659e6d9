#pragma once

#include <sched.h>
#include <sys/mount.h>
#include <sys/resource.h>

#include "tests/checkpoint/daemons.h"

namespace gradpool::test {

// Makes a folder a small disk of its own where this process may mount one. Elsewhere a limit on the
// size of the daemons' files stands in for that.
class SmallDisk {
 public:
  explicit SmallDisk(std::string folder) : folder_(std::move(folder)) {
    mounted_ = unshare(CLONE_NEWNS) == 0 &&
               mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
               mount("tmpfs", folder_.c_str(), "tmpfs", 0, "size=16m") == 0;
  }
  ~SmallDisk() {
    if (mounted_) umount2(folder_.c_str(), MNT_DETACH);
  }

  const char* complaint() const { return mounted_ ? "No space left" : "File too large"; }

  // Leaves room for a small file, or makes room again.
  void SetFull(const Daemons& daemons, bool full) const {
    constexpr uint64_t kRoom = 64 << 10;
    if (mounted_) {
      WriteFile(folder_ + "/ballast", std::string(full ? fs::space(folder_).free - kRoom : 0, 'x'));
      return;
    }
    const rlimit limit = {full ? kRoom : RLIM_INFINITY, RLIM_INFINITY};
    for (int i = 0; i < daemons.size(); ++i) {
      ASSERT_EQ(prlimit(daemons[i].id(), RLIMIT_FSIZE, &limit, nullptr), 0);
    }
  }

 private:
  std::string folder_;
  bool mounted_;
};

}  // namespace gradpool::test
