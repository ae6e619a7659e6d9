#include "base/version.h"

namespace gradpool {

const char* const kVersion = GRADPOOL_VERSION;

}  // namespace gradpool
