// Bad pushes and divergence: who is named, where, and in which words.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "base/members.h"
#include "model/health/norm_watch.h"
#include "model/health/peer_watch.h"
#include "model/health/twins.h"
#include "model/workers/roster.h"

namespace gradpool {

// It only watches: no push counts differently for what it finds. A worker that it is told of must
// be on the roster. Not thread-safe.
class Health {
 public:
  // For a push that counts. Returns a warning for its sender, or "".
  std::string Hear(const std::string& worker, double norm, double weight, uint64_t digest);
  // For a push that was refused because it would overflow.
  void HearOverflow(const std::string& worker, const absl::Status& why, int64_t step,
                    Roster& roster, absl::Time now);
  void EndStep(int64_t step, Roster& roster, absl::Time now);
  void Describe(const Roster& roster, absl::Time now, ModelInfo& info) const;

  // What the daemon is to log: of one worker, or of divergence, at most a line a minute.
  std::vector<std::string> TakeWarnings() { return std::exchange(warnings_, {}); }

  NormWatch norms;
  Twins twins;

  GP_MEMBERS(norms, twins, peers_norms, peers_weights, divergence_warned_at, warnings)

 private:
  void Warn(const std::string& text, absl::Time& last, absl::Time now);
  void Blame(BadPushes& pushes, std::string what, absl::Time now);
  std::string DescribeDivergence() const;

  PeerWatch peers_norms_{100};
  PeerWatch peers_weights_{10'000};  // Workers' shares of the data differ widely.
  absl::Time divergence_warned_at_ = absl::InfinitePast();
  std::vector<std::string> warnings_;
};

}  // namespace gradpool
