#pragma once

#include "gradpool/spec.h"

namespace gradpool {

// Calls `visit(name, pointer to member)` for each field of Settings.
template <typename Visit>
void ForEachSetting(Visit visit) {
  visit("quorum", &Settings::quorum);
  visit("backups", &Settings::backups);
  visit("min_quorum", &Settings::min_quorum);
  visit("start_quorum", &Settings::start_quorum);
  visit("deadline", &Settings::deadline);
  visit("grace", &Settings::grace);
  visit("max_staleness", &Settings::max_staleness);
  visit("staleness_discount", &Settings::staleness_discount);
  visit("repeat_pushes", &Settings::repeat_pushes);
  visit("lease", &Settings::lease);
  visit("max_idle", &Settings::max_idle);
  visit("max_norm", &Settings::max_norm);
  visit("start_wait", &Settings::start_wait);
}

}  // namespace gradpool
