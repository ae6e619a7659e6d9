// The pages of tables that ride with a Pull.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "server/calls/call.h"

namespace gradpool::server {

class Pages {
 public:
  static absl::StatusOr<Pages> Of(const v1::PullRequest& request, const ModelChecks& checks,
                                  const MemoryBudget& budget);

  // About what Write would add.
  uint64_t Bytes(const Parameters& parameters) const;
  void Write(const Parameters& parameters, Reply& reply) const;

 private:
  std::map<std::string, RowQuery> queries_;  // By table.
  uint64_t most_bytes_ = 0;                  // For all of them.
};

}  // namespace gradpool::server
