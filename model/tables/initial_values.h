// What a row holds before it is trained.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/functional/function_ref.h"
#include "gradpool/spec.h"

namespace gradpool {

// Writes the `table.dim` initial values of each of `ids` to `out(its position)`, in `dtype`: the
// table's, or its wide type. They depend on nothing but the id and the table's seed, init and
// init_scale.
void WriteInitialValues(const Table& table, std::span<const int64_t> ids, DType dtype,
                        absl::FunctionRef<std::byte*(size_t)> out);

}  // namespace gradpool
