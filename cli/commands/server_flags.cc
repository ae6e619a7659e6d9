#include "cli/commands/server_flags.h"

#include <limits>

#include "base/status.h"
#include "cli/parsing/flags.h"
#include "spec/placement.h"

namespace gradpool::cli {

void AddServerFlags(Command& command, ServerFlags& values, const char* default_data_dir) {
  ServerOptions& server = values.server;
  LogOptions& log = values.log;
  Flag data_dir = FolderFlag("data-dir", server.data_dir,
                             absl::StrFormat("For checkpoints (default: %s)", default_data_dir));
  data_dir.is_overruled = [&values] { return values.in_memory; };
  Flag in_memory = Switch("in-memory", values.in_memory, "Save nothing");
  in_memory.is_overruled = [&server] { return !server.data_dir.empty(); };
  in_memory.read = [&values, read = in_memory.read](const std::string& text) {
    GP_RETURN_IF_ERROR(read(text));
    if (!values.in_memory || values.server.data_dir.empty()) return absl::OkStatus();
    return InvalidArgument(
        "it saves nothing, and yet there is a --data-dir; give only one of them");
  };
  const auto choose_format = [&log](size_t choice) {
    log.format = static_cast<LogFormat>(choice);
    ConfigureLog(log);
  };
  const auto choose_level = [&log](size_t choice) {
    log.level = static_cast<LogLevel>(choice);
    ConfigureLog(log);
  };
  const std::vector<Flag> flags = {
      TextFlag("listen", "HOST:PORT", server.listen,
               "Port 0 picks a free one (default: " + server.listen + ")"),

      data_dir,
      in_memory,
      DurationFlag("checkpoint-every", server.checkpoint_every, "Such as 90s, 5m or never"),
      CountFlag("keep-checkpoints", server.keep_checkpoints, 1,
                "Of the newest, besides older history and those with a tag"),
      SizeFlag("max-disk", server.max_disk, "For those with no tag (default: half of the room)"),

      ListFlag("shards", "A,B,C", server.shards, "A cluster's addresses, in one order for all"),
      CountFlag("shard", server.shard, 0, std::numeric_limits<int>::max(),
                "This daemon's place in --shards, or among --shard-count"),

      ListFlag("etcd", "A,B,C", server.etcd, "Find the cluster there, and allow a standby"),
      TextFlag("cluster", "NAME", server.cluster, "Its name in etcd"),
      CountFlag("shard-count", server.shard_count, 1, kMaxShards, "How many shards it has"),
      TextFlag("advertise", "HOST:PORT", server.advertise,
               "Where others reach this daemon (default: as bound)"),
      FileFlag("etcd-ca", server.etcd_ca, "Has signed etcd's certificate; turns TLS on"),
      FileFlag("etcd-cert", server.etcd_cert, "A PEM certificate to show etcd"),
      FileFlag("etcd-key", server.etcd_key, "That certificate's key"),
      TextFlag("etcd-user", "NAME", server.etcd_user, "Who to be in etcd"),
      FileFlag("etcd-password-file", server.etcd_password_file, "Holds that user's password"),

      FileFlag("tls-cert", server.tls_cert, "Serve TLS with this PEM certificate"),
      FileFlag("tls-key", server.tls_key, "That certificate's key"),
      FileFlag("tls-client-ca", server.tls_client_ca, "Must have signed each client's certificate"),
      FileFlag("tls-ca", server.tls_ca, "Has signed the other shards' certificates"),
      FileFlag("token-file", server.token_file, "Holds a token that clients must send"),
      FileFlag("read-token-file", server.read_token_file, "Holds a second one, for reading only"),
      Switch("insecure", server.insecure, "Allow other addresses than loopback, unprotected"),
      Switch("insecure-metrics", server.insecure_metrics, "Allow that for --metrics alone"),
      Opposite("no-shared-memory", server.shared_memory, "Have clients on this host use gRPC too"),

      SizeFlag("max-memory", server.max_memory,
               "Such as 8GiB (default: 80% of the cgroup or machine)"),
      CountFlag("max-objects", server.max_objects, 1, "Models and accumulators"),
      CountFlag("max-waiters", server.max_waiters, 1, "Calls that wait"),
      CountFlag("max-workers", server.max_workers, 1, "Workers of one model"),
      DurationFlag("stall-timeout", server.stall_timeout,
                   "Cut off a transfer that all but stands still"),
      DurationFlag("notice-every", server.notice_every, "Tell a waiting call what it waits for"),

      TextFlag("metrics", "HOST:PORT", server.metrics, "Serve Prometheus metrics there"),
      FileFlag("timeline", server.timeline, "Write steps and pushes to it, for Perfetto"),
      ChoiceFlag("log-format", {"text", "json"}, choose_format, "Of stderr (default: text)"),
      ChoiceFlag("log-level", {"info", "warning", "error"}, choose_level,
                 "The least that is logged (default: warning)"),
  };
  command.flags.insert(command.flags.end(), flags.begin(), flags.end());
}

}  // namespace gradpool::cli
