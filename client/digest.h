// A hash of a push's gradients, by which a server notices workers that train on the same data.
#pragma once

#include <cstdint>

#include "gradpool/tensor.h"

namespace gradpool::client {

// 0 at most steps, which keeps it cheap, and for gradients that seem to be all zeros.
uint64_t DigestOf(const NamedGradients& gradients, int64_t local_step);

}  // namespace gradpool::client
