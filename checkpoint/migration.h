// Documents of earlier formats, as the next format has them. For documents.cc alone.
#pragma once

#include "checkpoint/json.h"

namespace gradpool::checkpoint {

// These throw Malformed.
json::Json ManifestFromFormat1(json::Json manifest);
json::Json PartFromFormat1(json::Json part);
// Manifests are the same in formats 2 and 3.
json::Json PartFromFormat2(json::Json part);

}  // namespace gradpool::checkpoint
