// One entry of a model's log.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/time/time.h"
#include "model/engine/order.h"
#include "model/log/inputs.h"

namespace gradpool {

// All that a decision depends on besides the job, and what it asks of the shards. Deciding reads no
// clock, no memory budget and no random number but those written here. So whoever applies the same
// records to the same model gets the same verdicts, leases, claims, ledger and remembered replies.
struct Record {
  uint64_t number = 0;  // From 1, with no gaps.
  absl::Time time;
  CallId call;
  Findings found;
  Input input;
  std::vector<Order> orders;  // These follow from the rest.
  int64_t date = 0;           // As Clock::Date.
};

}  // namespace gradpool
