// Tells which pushes are, by some measure, far above those of the other workers.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/members.h"

namespace gradpool {

// Each worker has one vote, however often it pushes: the peak of its own measures, which fades
// slowly. A peak, since near the end of training most batches have next to no gradient and a few
// have an ordinary one. Not thread-safe.
class PeerWatch {
 public:
  struct Outlier {
    std::string worker;
    double measure = 0;
    double typical = 0;
  };

  // A push is outlying at `factor` times the median vote.
  explicit PeerWatch(double factor) : factor_(factor) {}

  // For a push that counts. A measure of 0 says nothing.
  void Hear(const std::string& worker, double measure);
  // Returns the step's outlying pushes.
  std::vector<Outlier> EndStep();

  GP_MEMBERS(factor, step, votes, typical, heard_since_count, suspects)

 private:
  struct Vote {
    double peak = 0;
    int64_t step = 0;  // Of its latest push.
    GP_MEMBERS(peak, step)
  };

  void CountVotes();

  double factor_;
  int64_t step_ = 0;
  absl::flat_hash_map<std::string, Vote> votes_;
  double typical_ = 0;  // The median when the votes were last counted.
  size_t heard_since_count_ = 0;
  std::vector<Outlier> suspects_;  // Of the step in progress, by `typical_`.
};

}  // namespace gradpool
