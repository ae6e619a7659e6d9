#pragma once

#include "gradpool/v1/service.pb.h"

namespace gradpool::wire {

// The `call` field of whichever request is set, or null if none is.
v1::Call* CallOf(v1::AnyRequest& request);

}  // namespace gradpool::wire
