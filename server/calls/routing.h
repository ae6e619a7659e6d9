// The way of every call: check the header, stage the parts, decide.
#pragma once

#include "absl/status/status.h"
#include "server/calls/call.h"

namespace gradpool::server {

// As a handler: it either fails, or sees to it that the call is answered.
absl::Status Route(const CallPtr& call);

}  // namespace gradpool::server
