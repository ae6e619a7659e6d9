// Documents of earlier formats, as the current one has them. For documents.cc alone.
#pragma once

#include "checkpoint/json.h"

namespace gradpool::checkpoint {

// For a part's document. Throws Malformed.
json::Json FromFormat1(json::Json part);

}  // namespace gradpool::checkpoint
