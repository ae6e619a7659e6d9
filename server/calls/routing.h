// Which handler a call goes to, on a lone server, on shard 0 and on the other shards.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "server/calls/call.h"

namespace gradpool::server {

// As a handler: it either fails, or sees to it that the call is answered.
absl::Status Route(const CallPtr& call);

// Of what the parts of a split call must agree on, or the shards would go different ways.
uint64_t DigestOf(const v1::AnyRequest& request);

// On a follower: stages its part of a split call, or describes its share of a model.
absl::Status Follow(const CallPtr& call);

// On shard 0, for a call that should have been split. A client sends whole what does not fit the
// model, and this says how it does not.
absl::Status RefuseUnsplit(const CallPtr& call);

}  // namespace gradpool::server
