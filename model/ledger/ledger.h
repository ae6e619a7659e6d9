// Which batches a model has been trained on, and who holds the others.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "base/members.h"
#include "model/ledger/book.h"

namespace gradpool {

inline constexpr size_t kMaxDatasets = 1024;

// A Book for each dataset. Not thread-safe.
class Ledger {
 public:
  using State = std::map<std::string, DataState>;

  static absl::Status Validate(const State& state);
  // Requires a valid state, which is that of `step`. Nobody holds anything.
  explicit Ledger(const State& state = {}, int64_t step = 0);
  // Of the published step.
  State state() const;
  std::map<std::string, EpochCount> counts() const;

  // Whether the request is valid, and its dataset is the one of that name or a new one.
  absl::Status Check(const std::string& name, const BatchRequest& request) const;
  // Requires that Check has passed.
  Book& Open(const std::string& name, const Dataset& dataset);

  // Whether a push that names these may count. Those that an `is_awaited` worker has kept are that
  // worker's, for it has been promised that its push will not be stale.
  bool MayCount(const std::string& worker, const BatchRequests& requests,
                absl::FunctionRef<bool(const std::string&)> is_awaited) const;
  // Requires MayCount.
  void Count(const BatchRequests& requests, int64_t step);
  // Undoes Count, for a step that is not yet published.
  void Uncount(const std::string& worker, const BatchRequests& requests, int64_t step);
  // For a push that did not count.
  void Free(const std::string& worker, const BatchRequests& requests);
  // The weights now have every step before `step`.
  void Publish(int64_t step);

  // Frees what the worker has queued, of all datasets.
  void FreeQueued(const std::string& worker);
  void Forget(const std::string& worker);
  // Forgets the readers for whom `end_of(worker, last_asked)` has come. Returns the next such time.
  absl::Time Expire(absl::FunctionRef<absl::Time(const std::string&, absl::Time)> end_of,
                    absl::Time now);

  GP_MEMBERS(books, published)

 private:
  std::map<std::string, Book> books_;
  int64_t published_;
};

}  // namespace gradpool
