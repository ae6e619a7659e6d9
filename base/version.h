#pragma once

namespace gradpool {

// "0.1.0".
extern const char* const kVersion;

}  // namespace gradpool
