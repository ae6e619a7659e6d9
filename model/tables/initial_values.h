// What a row holds before it is trained.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gradpool/spec.h"

namespace gradpool {

// Writes the `table.dim` initial values of `id` to `out`, in `dtype`: the table's, or its wide
// type. They depend on nothing but the id and the table's seed, init and init_scale.
void WriteInitialValues(const Table& table, int64_t id, DType dtype, std::byte* out);

}  // namespace gradpool
