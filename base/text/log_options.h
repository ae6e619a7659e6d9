// How the lines of base/text/log.h are written. Only the program that owns the process chooses
// that.
#pragma once

#include <string>

#include "base/text/log.h"

namespace gradpool {

enum class LogFormat { kText, kJson };

struct LogOptions {
  LogFormat format = LogFormat::kText;
  LogLevel level = LogLevel::kWarning;  // The least that is written.
};

// Thread-safe.
void ConfigureLog(const LogOptions& options);

// Logs at kInfo something that the operator cannot do without, such as a port that was picked. It
// is hidden only if warnings are.
void Announce(const std::string& message);

}  // namespace gradpool
