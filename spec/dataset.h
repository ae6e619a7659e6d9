// Datasets, their positions, and what a worker and the ledger tell each other about those.
// data.proto describes the messages' fields.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "gradpool/data.h"

namespace gradpool {

// Each file of a stream has this many positions, whatever its length turns out to be.
inline constexpr int64_t kFilePositions = int64_t{1} << 40;
inline constexpr int64_t kMaxEpoch = (int64_t{1} << 62) - 1;

struct BatchRequest {
  Dataset dataset;
  int64_t epoch = 0;
  std::vector<Interval> epochs;
  std::vector<Span> trained;
  std::vector<Span> kept;
  std::vector<Span> queued;
  std::vector<Span> absent;
  int64_t wanted = 0;
  bool only_trained = false;
};

struct BatchGrant {
  std::vector<Span> queued;
  std::vector<Interval> epochs;
  bool is_last = false;
};

// By the name of a dataset.
using BatchRequests = std::map<std::string, BatchRequest>;
using BatchGrants = std::map<std::string, BatchGrant>;

// In the order of the wire's.
enum class BatchOutcome { kGranted = 1, kCounted, kAwaited, kStale, kBusy };

absl::Status Validate(const Dataset& dataset);
absl::Status Validate(const BatchRequest& request);
absl::Status Validate(const DataState& state);
// InvalidArgument, which shows both, if they differ.
absl::Status CheckSameDataset(const std::string& name, const Dataset& known, const Dataset& given);

// The end of an epoch's positions, for a valid dataset.
int64_t EndOfEpoch(const Dataset& dataset);
// For a stream: the start of the file after the one that has `position`.
constexpr int64_t EndOfFile(int64_t position) {
  return (position / kFilePositions + 1) * kFilePositions;
}

// Which sample, or for a stream which file, an epoch has in each place. It takes no memory for
// them. A saved ledger depends on it, so it must never change.
class EpochOrder {
 public:
  EpochOrder(const Dataset& dataset, int64_t epoch);
  // Requires a place below the dataset's size.
  int64_t operator[](int64_t place) const;

 private:
  uint64_t size_;
  uint64_t key_;
  int half_bits_;  // 0 if it does not shuffle.
};

}  // namespace gradpool
