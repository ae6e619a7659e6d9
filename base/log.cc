#include "base/log.h"

#include <cstdio>

namespace gradpool {

void Log(LogLevel level, const std::string& message) {
  if (level != LogLevel::kInfo) std::fprintf(stderr, "gradpool: %s\n", message.c_str());
}

}  // namespace gradpool
