// A daemon's client of etcd.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "gradpool/server.h"
#include "server/failover/world.h"
#include "wire/network/address.h"

namespace gradpool::server {

// As wire::Address::Parse, with etcd's port by default, and with "http://" or "https://" allowed.
absl::StatusOr<wire::Address> ParseEtcdAddress(const std::string& text);

// Under /gradpool/CLUSTER/, the key shards/N has a shard's seats, and daemons/ID lasts for as long
// as that daemon's lease. Both hold JSON. It has a thread, which renews the lease and reads them
// all twice a second. Destruction ends the lease.
class Etcd : public failover::Arbiter {
 public:
  // The options are valid. Fails if a file that they name is of no use.
  static absl::StatusOr<std::unique_ptr<Etcd>> Open(const ServerOptions& options);

  // `on_view` runs on its thread.
  virtual void Start(failover::Contact self, std::function<void(failover::View)> on_view) = 0;
};

}  // namespace gradpool::server
