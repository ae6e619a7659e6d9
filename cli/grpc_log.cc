#include "cli/grpc_log.h"

#include <grpc/support/log.h>

#include <string>

#include "absl/strings/match.h"
#include "base/text/log.h"

#if __has_include(<grpcpp/version_info.h>)
#include <grpcpp/version_info.h>
#endif

// From 1.65 on, gRPC logs through Abseil.
#if defined(GRPC_CPP_VERSION_MINOR) && \
    GRPC_CPP_VERSION_MAJOR * 1000 + GRPC_CPP_VERSION_MINOR >= 1065
#define GP_GRPC_LOGS_THROUGH_ABSEIL
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink.h"
#include "absl/log/log_sink_registry.h"
#endif

namespace gradpool::cli {
namespace {

// What gRPC calls an error is mostly one connection's trouble. Any stranger can cause a failed
// handshake, and the client that has one is told why.
void Relay(bool is_error, absl::string_view source_file, absl::string_view text) {
  const bool is_news = is_error && !absl::StrContains(source_file, "ssl_transport_security");
  Log(is_news ? LogLevel::kWarning : LogLevel::kInfo, "gRPC: " + std::string(text));
}

}  // namespace

void CaptureGrpcLog() {
#ifdef GP_GRPC_LOGS_THROUGH_ABSEIL
  struct Sink : absl::LogSink {
    void Send(const absl::LogEntry& entry) override {
      Relay(entry.log_severity() >= absl::LogSeverity::kError, entry.source_filename(),
            entry.text_message());
    }
  };
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  absl::AddLogSink(new Sink);
#else
  gpr_set_log_function([](gpr_log_func_args* entry) {
    Relay(entry->severity == GPR_LOG_SEVERITY_ERROR, entry->file, entry->message);
  });
#endif
}

}  // namespace gradpool::cli
