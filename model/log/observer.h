// Whoever wants to know of each push and step of a model.
#pragma once

#include <cstdint>
#include <string>

#include "absl/time/time.h"

namespace gradpool {

// It is called with the model's mutex held, so it must be brief and must not call the model. Times
// are those of the model's clock.
class ModelObserver {
 public:
  virtual ~ModelObserver() = default;

  // A push has been accepted or found stale. `began` is when the worker could start on it, if that
  // is known, and otherwise `now`.
  virtual void OnPush(const std::string& worker, int64_t local_step, bool accepted,
                      absl::Time began, absl::Time now) = 0;

  // A step has been flushed with `count` pushes.
  virtual void OnStep(int64_t step, int64_t count, absl::Time began, absl::Time first_gradient,
                      absl::Time now) = 0;
};

}  // namespace gradpool
