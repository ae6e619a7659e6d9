// What a server tells its operator.
#pragma once

#include <string>

namespace gradpool {

enum class LogLevel { kInfo, kWarning, kError };

// Writes one line to stderr. Users' text in `message` has been through Quote. Thread-safe.
void Log(LogLevel level, const std::string& message);

}  // namespace gradpool
