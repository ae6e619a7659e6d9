// What an id with no row reads as, if the caller has chosen that.
#pragma once

#include "absl/status/status.h"
#include "gradpool/tensor.h"

namespace gradpool::client {

// Sets the rows that were not `found` to `otherwise`. InvalidArgument, whether or not there are
// any, unless that is a scalar or a row.
absl::Status FillUnfound(const Tensor& found, const Tensor& otherwise, Tensor& rows);

}  // namespace gradpool::client
