#pragma once

#include <string_view>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "gradpool/autodiff/error.h"

namespace gradpool::autodiff {

// Throws an Error of code InvalidArgument.
template <typename... Args>
[[noreturn, gnu::cold, gnu::noinline]] void Fail(const absl::FormatSpec<Args...>& format,
                                                 const Args&... args) {
  throw Error(InvalidArgument(format, args...));
}

// Calls `body`. If it throws an Error, puts `where()` before the message.
template <typename Body, typename Where>
decltype(auto) Explained(Body&& body, Where&& where) {
  try {
    return body();
  } catch (const Error& error) {
    throw Error(WithContext(error.status(), where()));
  }
}

}  // namespace gradpool::autodiff
