// How autodiff fails. Code that computes with Values is written as formulas, so it throws Error.
// Everything around it (ValueAndGradients, graphs, libraries, registries) returns a status.
#pragma once

#include <stdexcept>
#include <type_traits>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace gradpool::autodiff {

class Error : public std::runtime_error {
 public:
  explicit Error(absl::Status status);
  const absl::Status& status() const { return status_; }

 private:
  absl::Status status_;
};

// The exception that is being handled, as a status. Call it only in a catch block.
absl::Status CurrentExceptionStatus();

// Calls `body`, and returns its result or, as a status, whatever it throws.
template <typename Body, typename Result = std::invoke_result_t<Body>>
std::conditional_t<std::is_void_v<Result>, absl::Status, absl::StatusOr<Result>> Try(Body&& body) {
  try {
    if constexpr (std::is_void_v<Result>) {
      std::forward<Body>(body)();
      return absl::OkStatus();
    } else {
      return std::forward<Body>(body)();
    }
  } catch (...) {
    return CurrentExceptionStatus();
  }
}

// The reverse of Try.
inline void OrThrow(const absl::Status& status) {
  if (!status.ok()) throw Error(status);
}

template <typename T>
T OrThrow(absl::StatusOr<T> result) {
  OrThrow(result.status());
  return *std::move(result);
}

}  // namespace gradpool::autodiff
