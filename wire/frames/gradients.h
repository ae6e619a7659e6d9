// The gradients of a push, in whichever forms they travel.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "gradpool/v1/service.pb.h"
#include "wire/frames/codecs.h"
#include "wire/frames/payload.h"

namespace gradpool::wire {

// Whether it takes more memory once it is decoded.
bool IsPacked(const v1::Gradient& message);

void Encode(const Int8Blocks& packed, const Shape& shape, PayloadWriter& payload,
            v1::Gradient& message);
void Encode(const Int4Blocks& packed, const Shape& shape, PayloadWriter& payload,
            v1::Gradient& message);
void Encode(const TopK& packed, const Shape& shape, PayloadWriter& payload, v1::Gradient& message);

// The memory that DecodeGradients will take beyond the payload. At most 2^62.
uint64_t UnpackedBytes(const v1::AnyRequest& request);

// Packed gradients come out dense. Rounded ones stay in 16 bits.
absl::StatusOr<Gradient> DecodeGradient(const v1::Gradient& message, PayloadReader& payload);
absl::StatusOr<NamedGradients> DecodeGradients(const v1::PushRequest& push, PayloadReader& payload);

}  // namespace gradpool::wire
