#include "server/options.h"

#include <algorithm>
#include <set>
#include <string>

#include "base/status.h"
#include "spec/placement.h"
#include "wire/address.h"

namespace gradpool::server {
namespace {

absl::Status ValidateShards(const ServerOptions& options) {
  const int count = static_cast<int>(options.shards.size());
  if (count > kMaxShards)
    return InvalidArgument("--shards lists %d, and the most is %d", count, kMaxShards);
  if (options.shard < 0 || options.shard >= std::max(count, 1)) {
    return InvalidArgument("--shard is %d, but --shards lists %d addresses, and they count from 0",
                           options.shard, count);
  }
  std::set<std::string> seen;
  for (const std::string& listed : options.shards) {
    const absl::StatusOr<wire::Address> address = wire::Address::Parse(listed);
    GP_RETURN_IF_ERROR(WithContext(address.status(), "--shards"));
    if (address->port == 0)
      return InvalidArgument("--shards lists %s, and needs the real port", address->ToString());
    if (!seen.insert(address->ToString()).second)
      return InvalidArgument("--shards lists %s twice", address->ToString());
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Validate(const ServerOptions& options) {
  GP_ASSIGN_OR_RETURN(const wire::Address address, wire::Address::Parse(options.listen));
  if (!address.IsLoopback() && !options.insecure) {
    return InvalidArgument(
        "%s is not a loopback address, and gradpool has no authentication: anyone who can reach it "
        "could read and change the models. Pass --insecure if the network is trusted",
        address.ToString());
  }
  if (options.max_memory == 0) return InvalidArgument("--max-memory is 0; it must be more");
  if (std::min(options.stall_timeout, options.notice_every) <= absl::ZeroDuration()) {
    return InvalidArgument("stall_timeout and notice_every must be more than 0");
  }
  if (options.checkpoint_every <= absl::ZeroDuration())
    return InvalidArgument("--checkpoint-every must be more than 0");
  if (options.keep_checkpoints < 1)
    return InvalidArgument("--keep-checkpoints is %d; it must be 1 or more",
                           options.keep_checkpoints);
  return ValidateShards(options);
}

}  // namespace gradpool::server
