#include <gmock/gmock.h>
#include <spdlog/sinks/ostream_sink.h>
#include <spdlog/spdlog.h>

#include <sstream>

#include "base/text/log.h"

namespace gradpool::test {
namespace {

TEST(LogTest, AndTheProgramsOwnSpdlogLeaveEachOtherAlone) {
  std::ostringstream own;
  const auto before = spdlog::default_logger();
  const auto logger = std::make_shared<spdlog::logger>(
      "gradpool", std::make_shared<spdlog::sinks::ostream_sink_mt>(own));
  spdlog::set_default_logger(logger);
  spdlog::set_pattern("own %v");

  testing::internal::CaptureStderr();
  Log(LogLevel::kWarning, "ours");
  logger->log(spdlog::source_loc(), spdlog::level::info, "theirs");

  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              testing::EndsWith("gradpool warning: ours\n"));
  EXPECT_EQ(own.str(), "own theirs\n");
  EXPECT_EQ(spdlog::get("gradpool"), logger);
  spdlog::set_default_logger(before);
}

}  // namespace
}  // namespace gradpool::test
