// Who may call, and what each may do.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "base/threads/event.h"
#include "gradpool/server.h"

namespace grpc {
class ServerContext;
class ServerCredentials;
}  // namespace grpc

namespace gradpool::wire {
class Credentials;
}

namespace gradpool::server {

class ServerTls;

enum class Access { kNone, kRead, kFull };

// A server's credentials, kept up to date with their files. Thread-safe.
class Gate {
 public:
  // The options are valid. Fails if a file that they name is of no use.
  static absl::StatusOr<std::unique_ptr<Gate>> Open(const ServerOptions& options);
  ~Gate();

  // With which to dial the other shards.
  const std::shared_ptr<wire::Credentials>& credentials() const { return credentials_; }
  std::shared_ptr<grpc::ServerCredentials> ForListening() const;

  // What the client of a new stream may do, judged by its metadata and its connection alone.
  // Unauthenticated or PermissionDenied if that is less than `needed`.
  absl::StatusOr<Access> Admit(const grpc::ServerContext& stream, Access needed);

 private:
  explicit Gate(std::shared_ptr<wire::Credentials> credentials);
  void WatchFiles();

  const std::shared_ptr<wire::Credentials> credentials_;
  std::unique_ptr<ServerTls> tls_;        // Null without TLS.
  std::atomic<int64_t> next_report_ = 0;  // In seconds of the monotonic clock.
  Event closing_;
  std::thread watcher_;
};

// PermissionDenied, for a client with the read-only token that has tried `what`.
absl::Status ReadOnly(const std::string& what);

}  // namespace gradpool::server
