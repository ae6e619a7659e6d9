#include "base/status.h"

#include <cstdio>
#include <cstdlib>

namespace gradpool {

void CheckFailed(const char* condition, const char* file, int line) {
  std::fprintf(stderr, "%s:%d: check failed: %s\n", file, line, condition);
  std::abort();
}

absl::Status WithContext(const absl::Status& status, std::string_view context) {
  if (status.ok()) return status;
  absl::Status result = Failure(status.code(), "%s: %s", context, status.message());
  status.ForEachPayload([&](auto key, const absl::Cord& value) { result.SetPayload(key, value); });
  return result;
}

}  // namespace gradpool
