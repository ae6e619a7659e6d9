// Which checkpoints are kept. docs/checkpoints.md has the rules.
#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "checkpoint/folder.h"

namespace gradpool::checkpoint {

struct Retention {
  int64_t newest = 1;           // How many of those to keep.
  uint64_t bytes = UINT64_MAX;  // For all with no tag.
  int64_t at_least = 1;         // So many are kept whatever their size, the very newest among them.
};

// The numbers of those to keep, of a folder's checkpoints, newest first. It reads no clock, so a
// pause in training takes nothing from the history.
std::set<int64_t> ChooseKept(const std::vector<Listed>& all, const Retention& retention);

}  // namespace gradpool::checkpoint
