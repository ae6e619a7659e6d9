// What a standby is told of a bare accumulator: first its image, and then each call's effect.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "accumulator/reply_cache.h"
#include "accumulator/saved.h"

namespace gradpool {

struct Admission {
  bool accepted;
  int64_t step;
  uint64_t incarnation;
};

// Effects, and not the calls themselves, since a call's outcome may depend on the free memory.
namespace effect {

struct Judged {
  CallId call;
  absl::StatusOr<Admission> admission = absl::UnknownError("");
  std::optional<Gradient> added;
};

// Takes are numbered from 1, in the order of these.
struct TakeQueued {
  CallId call;
  int64_t required = 0;
};

struct TakeCancelled {
  uint64_t number = 0;
};

struct TakesFailed {};

struct Acknowledged {
  CallId call;
};

struct StepSet {
  CallId call;
  int64_t step = 0;
};

}  // namespace effect

using Effect = std::variant<effect::Judged, effect::TakeQueued, effect::TakeCancelled,
                            effect::TakesFailed, effect::Acknowledged, effect::StepSet>;

struct AccumulatorImage {
  struct Take {
    uint64_t number = 0;
    CallId call;
    int64_t required = 0;
    std::optional<absl::StatusOr<Gradient>> result;  // No value while it waits.
  };

  SavedAccumulator saved;
  uint64_t incarnation = 0;
  ReplyCache<absl::StatusOr<Admission>> admissions;
  ReplyCache<absl::Status> step_changes;
  std::vector<Take> takes;  // By their numbers.
  uint64_t last_take = 0;
};

}  // namespace gradpool
