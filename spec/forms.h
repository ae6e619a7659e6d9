// The forms of exports and extras, whose dtypes are those of safetensors.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/status/statusor.h"
#include "gradpool/results.h"
#include "gradpool/spec.h"

namespace gradpool {

// InvalidArgument for an unknown dtype, or a shape that no tensor can have.
absl::StatusOr<uint64_t> ByteSize(const Form& form);
// Require a valid form.
size_t ElementBytes(const Form& form);

Form FormOf(const Tensor& tensor);

absl::Status ValidateExports(const ModelSpec& spec);
// Checks each of `changes`, and that `current` with them in place is within kMaxExtrasBytes.
absl::Status ValidateExtras(const Extras& changes, const Extras& current = {});

}  // namespace gradpool
