#include "client/default_rows.h"

#include <cstring>

#include "base/status.h"

namespace gradpool::client {

absl::Status FillUnfound(const Tensor& found, const Tensor& otherwise, Tensor& rows) {
  const Shape shape = {rows.shape().back()};
  if (otherwise.is_outline() || (otherwise.rank() != 0 && otherwise.shape() != shape)) {
    return InvalidArgument("the default is %s, and must be a scalar or a row of %d values",
                           Describe(otherwise), shape.front());
  }
  const Tensor row = otherwise.rank() == 0 ? Tensor::Full(rows.dtype(), shape, otherwise.item())
                                           : otherwise.Cast(rows.dtype());
  for (int64_t i = 0; i < found.size(); ++i) {
    if (found.data()[i] == std::byte{0})
      std::memcpy(rows.mutable_data() + i * row.byte_size(), row.data(), row.byte_size());
  }
  return absl::OkStatus();
}

}  // namespace gradpool::client
