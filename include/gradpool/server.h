// A server inside this process. `gradpool serve` is one of these and little else.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace gradpool {

struct ServerOptions {
  std::string listen = "127.0.0.1:0";  // Port 0 picks a free one.
  // Allows an address other than loopback. Whoever can reach it can read and change everything.
  bool insecure = false;
  // Bytes for stored state and data in flight. By default 80% of the cgroup or the machine.
  std::optional<uint64_t> max_memory;
  // A client that is in the middle of a transfer and moves nothing for this long is cut off.
  absl::Duration stall_timeout = absl::Seconds(10);
  // How often a waiting call is told what it waits for.
  absl::Duration notice_every = absl::Seconds(30);

  // The folder for checkpoints, of which the newest is restored at start. If empty, nothing is
  // saved.
  std::string data_dir;
  absl::Duration checkpoint_every = absl::Seconds(60);  // It may be infinite.
  int64_t keep_checkpoints = 3;  // Of the newest, besides older history and those with a tag.

  // The addresses of a cluster's servers, in the same order for each, and this one's place in them.
  std::vector<std::string> shards;
  int shard = 0;

  // Paths of PEM files, which are read again when they change.
  std::string tls_cert;
  std::string tls_key;
  std::string tls_client_ca;  // Clients must show a certificate that it has signed.
  std::string tls_ca;         // Has signed the other shards' certificates. By default the system's.
  // Paths of files with a token that clients must send. The second allows only reading.
  std::string token_file;
  std::string read_token_file;

  // "HOST:PORT" on which to serve Prometheus metrics.
  std::string metrics;
  // A file to which steps and pushes are written, for Perfetto.
  std::string timeline;

  int64_t max_objects = 100'000;  // Models and accumulators.
  int64_t max_waiters = 100'000;  // Calls that wait.
  int64_t max_workers = 100'000;  // Of one model.

  // Offers shared memory to clients on this host.
  bool shared_memory = true;
  // Allows metrics, which have no TLS and no token, on an address other than loopback.
  bool insecure_metrics = false;

  // Bytes for the checkpoints with no tag in shard 0's folder. The newest is kept in any case. By
  // default half of the room that the smallest of the shards' disks has for them, and enough for
  // `keep_checkpoints`.
  std::optional<uint64_t> max_disk;

  // In place of `shards`: the addresses of an etcd, in which the servers of the cluster with this
  // name find each other. Two with one `shard` are its primary and its standby.
  std::vector<std::string> etcd;
  std::string cluster;
  int shard_count = 1;
  // Where clients and the other servers reach this one. By default the address that it has bound,
  // with the host's name in place of a wildcard.
  std::string advertise;
  // Paths of PEM files. The first turns TLS on, and the other two are for etcd to check.
  std::string etcd_ca;
  std::string etcd_cert;
  std::string etcd_key;
  std::string etcd_user;
  std::string etcd_password_file;
};

// Thread-safe.
class Server {
 public:
  // Returns once it listens. Fails if the address or the data folder is in use, or if there are
  // checkpoints and none can be restored. A shard restores later, once the others are up.
  static absl::StatusOr<Server> Start(const ServerOptions& options = {});

  Server(Server&&) noexcept;
  Server& operator=(Server&&) noexcept;
  ~Server();

  // "HOST:PORT", with the port that was picked.
  const std::string& address() const;
  // The same for metrics, or empty if none are served.
  const std::string& metrics_address() const;

  // Blocks until the server has stopped, because of Close or because a client asked it to. Fails if
  // the last checkpoint could not be written, or if a cluster stopped because it could restore
  // none.
  absl::Status Wait();

  // Tells every waiting call that the server is shutting down, and stops. Destruction does too.
  // With a data folder it first writes a checkpoint, and the calls wait for the server to return.
  // A primary that has a standby hands over to that instead.
  void Close();
  // Begins the same, and returns at once. If the checkpoint fails or another shard is silent, the
  // server keeps trying, until it succeeds, Close is called, or a client forces it to stop.
  void CloseWhenSaved();

 private:
  class Impl;
  explicit Server(std::unique_ptr<Impl> impl);
  std::unique_ptr<Impl> impl_;
};

}  // namespace gradpool
