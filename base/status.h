#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"

#define GP_RETURN_IF_ERROR(expression)                                            \
  do {                                                                            \
    if (absl::Status gp_status = (expression); !gp_status.ok()) return gp_status; \
  } while (false)

#define GP_CONCAT_INNER(a, b) a##b
#define GP_CONCAT(a, b) GP_CONCAT_INNER(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define GP_ASSIGN_OR_RETURN_INNER(result, target, expression) \
  auto result = (expression);                                 \
  if (!result.ok()) return std::move(result).status();        \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#define GP_ASSIGN_OR_RETURN(target, expression) \
  GP_ASSIGN_OR_RETURN_INNER(GP_CONCAT(gp_result_, __LINE__), target, expression)

// Aborts on a programmer's error. Input from a client must never be able to reach one.
#define GP_CHECK(condition) \
  ((condition) ? void() : ::gradpool::CheckFailed(#condition, __FILE__, __LINE__))

namespace gradpool {

[[noreturn]] void CheckFailed(const char* condition, const char* file, int line);

template <typename... Args>
absl::Status Failure(absl::StatusCode code, const absl::FormatSpec<Args...>& format,
                     const Args&... args) {
  return {code, absl::StrFormat(format, args...)};
}

template <typename... Args>
absl::Status InvalidArgument(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return Failure(absl::StatusCode::kInvalidArgument, format, args...);
}

template <typename... Args>
absl::Status FailedPrecondition(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return Failure(absl::StatusCode::kFailedPrecondition, format, args...);
}

// Puts "context: " before the message of a failure.
absl::Status WithContext(const absl::Status& status, std::string_view context);

}  // namespace gradpool
