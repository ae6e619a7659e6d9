#include "base/text/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <atomic>
#include <memory>

#include "base/text/characters.h"
#include "base/text/json_string.h"
#include "base/text/log_options.h"

namespace gradpool {
namespace {

constexpr char kTextPattern[] = "%Y-%m-%dT%H:%M:%S.%eZ gradpool %l: %v";
constexpr char kJsonPattern[] = R"({"time":"%Y-%m-%dT%H:%M:%S.%eZ","level":"%l","message":%v})";

std::atomic<LogFormat> log_format = LogOptions().format;
std::atomic<LogLevel> log_level = LogOptions().level;

// It stays out of spdlog's registry, which belongs to whatever program embeds a server. It is never
// destroyed, because other threads may log while the process exits.
spdlog::logger* NewLogger(const char* pattern) {
  auto* logger = new spdlog::logger("gradpool", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  logger->set_pattern(pattern, spdlog::pattern_time_type::utc);
  return logger;
}

void Write(spdlog::level::level_enum level, const std::string& message) {
  static spdlog::logger* const kText = NewLogger(kTextPattern);
  static spdlog::logger* const kJson = NewLogger(kJsonPattern);
  const bool is_json = log_format == LogFormat::kJson;
  const std::string line = is_json ? JsonString(message) : Printable(message);
  (is_json ? kJson : kText)->log(spdlog::source_loc(), level, spdlog::string_view_t(line));
}

}  // namespace

void ConfigureLog(const LogOptions& options) {
  log_format = options.format;
  log_level = options.level;
}

void Log(LogLevel level, const std::string& message) {
  constexpr spdlog::level::level_enum kLevels[] = {spdlog::level::info, spdlog::level::warn,
                                                   spdlog::level::err};
  if (level >= log_level.load()) Write(kLevels[static_cast<int>(level)], message);
}

void Announce(const std::string& message) {
  if (log_level.load() <= LogLevel::kWarning) Write(spdlog::level::info, message);
}

}  // namespace gradpool
