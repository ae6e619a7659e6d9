// The lossy forms of a float32 gradient, which tensor.proto describes.
#pragma once

#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "gradpool/tensor.h"
#include "gradpool/transport.h"
#include "tensor/int4.h"

namespace gradpool::wire {

// InvalidArgument unless these forms can carry it out.
absl::Status Validate(const Compression& compression);

// Whether every value is finite in float16.
bool FitFloat16(std::span<const float> values);

struct Int8Blocks {
  Tensor codes;
  Tensor scales;
};

struct TopK {
  Tensor positions;
  Tensor values;
};

// These take finite values, fewer than 2^31, and leave in them what has not been packed.
Int8Blocks PackInt8(std::span<float> values);
// Of equal magnitudes it takes the first. Requires that `count` is 1 to the number of values.
TopK PackTopK(std::span<float> values, int64_t count);

// InvalidArgument unless it is the packed form of so many elements. They accept outlines.
absl::Status CheckPacked(const Int8Blocks& packed, int64_t size);
absl::Status CheckPacked(const Int4Blocks& packed, int64_t size);
absl::Status CheckPacked(const TopK& packed, int64_t size);

// Require what CheckPacked checks.
void Unpack(const Int8Blocks& packed, std::span<float> out);
void Unpack(const TopK& packed, std::span<float> out);

}  // namespace gradpool::wire
