#include "cli/grpc_log.h"

#include <grpc/support/log.h>

#include <string>

#include "base/log.h"

#if __has_include(<grpcpp/version_info.h>)
#include <grpcpp/version_info.h>
#endif

// From 1.65 on, gRPC logs through Abseil.
#if defined(GRPC_CPP_VERSION_MINOR) && \
    GRPC_CPP_VERSION_MAJOR * 1000 + GRPC_CPP_VERSION_MINOR >= 1065

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink.h"
#include "absl/log/log_sink_registry.h"

namespace gradpool::cli {

void CaptureGrpcLog() {
  struct Sink : absl::LogSink {
    void Send(const absl::LogEntry& entry) override {
      const bool is_error = entry.log_severity() >= absl::LogSeverity::kError;
      Log(is_error ? LogLevel::kWarning : LogLevel::kInfo,
          "gRPC: " + std::string(entry.text_message()));
    }
  };
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  absl::AddLogSink(new Sink);
}

}  // namespace gradpool::cli

#else

namespace gradpool::cli {

void CaptureGrpcLog() {
  gpr_set_log_function([](gpr_log_func_args* entry) {
    // What gRPC calls an error is mostly one connection's trouble, such as a failed handshake.
    const bool is_error = entry->severity == GPR_LOG_SEVERITY_ERROR;
    Log(is_error ? LogLevel::kWarning : LogLevel::kInfo, std::string("gRPC: ") + entry->message);
  });
}

}  // namespace gradpool::cli

#endif
