// A worker's progress that is not yet merged, fragment by fragment.
#pragma once

#include <cstdint>
#include <list>
#include <set>
#include <string>
#include <vector>

#include "client/backlog.h"
#include "gradpool/results.h"

namespace gradpool::client {

// A local step is in the job's weights once every fragment has been merged after it. So its batches
// are named by the push that is the last of those. Not thread-safe.
class Fragments {
 public:
  // What the local steps since a fragment's last merge add up to.
  struct Progress {
    double weight = 0;
    int64_t steps = 0;
  };

  // Every worker cuts the same variables in the same way. There are at least `count` that are
  // trained. The buffers all go into the first fragment.
  Fragments(const ModelSpec& spec, const std::vector<std::string>& names, int64_t count);

  int64_t count() const { return std::ssize(names_); }
  // Of the fragment whose turn it is at this step of the model.
  const std::vector<std::string>& names(int64_t step) const { return names_[step % count()]; }
  bool empty() const;
  // The local steps that are unsent or travelling, as a mean over the fragments.
  double MeanUnmerged() const;

  // A local step, with the hand's batches.
  void Add(double weight, Hand& hand);

  // One fragment travels at a time. `completed` gets the batches that its push is to name.
  Progress Send(int64_t step, Stash& completed);
  // If the push did not count, its fragment has that progress still to send.
  void Land(bool has_counted, Stash& completed);
  // Gives all progress up, and frees its batches.
  void Clear();

 private:
  struct Unmerged {
    Stash batches;
    std::set<int64_t> lacking;  // Fragments.
  };

  std::vector<std::vector<std::string>> names_;
  std::vector<Progress> progress_;
  Stash unsent_;  // Since the last Send.
  std::list<Unmerged> unmerged_;
  int64_t travelling_ = 0;
  Progress sent_;
};

}  // namespace gradpool::client
