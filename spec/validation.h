// Whether a definition makes sense. Each failure is InvalidArgument, and names the setting and the
// values that it may have.
#pragma once

#include <cstddef>
#include <string_view>

#include "absl/status/status.h"
#include "gradpool/results.h"
#include "gradpool/spec.h"

namespace gradpool {

inline constexpr size_t kMaxNameBytes = 1024;

// A name is 1 to kMaxNameBytes bytes of UTF-8. `what` is, say, "a worker's name".
absl::Status ValidateName(std::string_view name, std::string_view what);

absl::Status Validate(const AccumulatorSpec& spec);
absl::Status Validate(const Settings& settings);
absl::Status Validate(const Table& table);
// The variables may be outlines. Those that are not must be finite, unless they are buffers.
absl::Status Validate(const ModelSpec& spec);

// A push's weight and metrics.
absl::Status ValidateWeighted(double weight, const Metrics& metrics);

}  // namespace gradpool
