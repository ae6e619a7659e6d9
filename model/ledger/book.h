// The ledger's record of one dataset.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "absl/time/time.h"
#include "base/members.h"
#include "spec/dataset.h"
#include "spec/spans.h"

namespace gradpool {

// Every position that a begun epoch lacks is in exactly one place: free, in one reader's hands, or
// in a step that is not yet published. Only that last place keeps a second push from counting it:
// holding a position merely keeps it from being given to others.
//
// Not thread-safe. Requests are valid, and of this dataset.
class Book {
 public:
  // A worker that has asked for batches.
  struct Reader {
    SpanSet kept;
    bool has_lost_some = false;  // Of what it has kept, so that the rest may not be whole batches.
    SpanSet queued;
    absl::Time last_asked;
  };

  explicit Book(const DataState& state = {});
  DataState state() const;
  const Dataset& dataset() const { return dataset_; }
  EpochCount count() const;
  const std::map<std::string, Reader>& readers() const { return readers_; }

  // Whether none of `spans` is in a step.
  bool IsUntrained(const SpanSet& spans) const;
  // Requires IsUntrained. Takes them from whoever holds them.
  void Count(const SpanSet& spans, int64_t step);
  // Undoes Count, and gives them back to the worker.
  void Uncount(const std::string& worker, const SpanSet& spans, int64_t step);
  // The weights now have every step before `step`.
  void Publish(int64_t step);

  // Makes the request the worker's holdings, as far as others do not hold them, and adds what it
  // wants, up to an even share among `workers`. A worker that `is_out` of batches gets at least one
  // if any is free.
  BatchGrant Exchange(const std::string& worker, const BatchRequest& request, int64_t workers,
                      bool is_out, absl::Time now);
  // Whether the request's epoch, and every one before it, is in the weights.
  bool IsCounted(const BatchRequest& request) const;

  void Free(const std::string& worker, const SpanSet& spans);
  // Frees all that the worker holds.
  void Forget(const std::string& worker);

  GP_MEMBERS(dataset, begun, lacking, free, unpublished, readers, published, finished_at)

 private:
  void Begin(int64_t epoch);
  // The first epoch up to the request's that it knows of and that has not been begun, if any.
  std::optional<int64_t> ForgottenEpoch(const BatchRequest& request) const;
  // Whether a position is free up to the request's epoch, if need be by beginning another.
  bool HasFree(const BatchRequest& request);
  void Strike(const SpanSet& spans);
  void Withhold(const SpanSet& spans);
  // Those of `spans` that are free, which they then are not.
  SpanSet Take(const SpanSet& spans);

  void DealBatches(Reader& reader, const BatchRequest& request, int64_t workers);
  void DealFiles(Reader& reader, const BatchRequest& request, int64_t workers, bool is_out);
  // Returns whether they are the short batch.
  bool DealScraps(Reader& reader, const BatchRequest& request);

  Dataset dataset_;
  IntervalSet begun_;
  SpanSet lacking_;
  SpanSet free_;
  std::map<int64_t, SpanSet> unpublished_;  // By step.
  std::map<std::string, Reader> readers_;
  int64_t published_ = 0;
  int64_t finished_at_;
};

}  // namespace gradpool
