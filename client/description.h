// Calls about a server as a whole, and what its shards say of themselves, put together.
#pragma once

#include "absl/status/statusor.h"
#include "client/connection.h"

namespace gradpool::client {

// These fail only if shard 0 does. Another shard that does not answer soon is reported as down.
absl::StatusOr<ServerInfo> DescribeServer(Connection& connection, const CallOptions& options);
absl::StatusOr<ModelInfo> DescribeModel(Connection& connection, const std::string& name,
                                        const CallOptions& options);

absl::StatusOr<CheckpointInfo> Checkpoint(Connection& connection, const std::string& tag,
                                          const CallOptions& options);

}  // namespace gradpool::client
