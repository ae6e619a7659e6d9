// Arithmetic on sizes in bytes, and when to copy a tensor.
#pragma once

#include <algorithm>
#include <cstdint>

#include "gradpool/tensor.h"

namespace gradpool {

// Above any memory, and low enough that adding a few such sizes cannot overflow.
inline constexpr uint64_t kSaturatedBytes = uint64_t{1} << 60;

constexpr uint64_t SaturatingAdd(uint64_t a, uint64_t b) {
  return std::min(std::min(a, kSaturatedBytes) + std::min(b, kSaturatedBytes), kSaturatedBytes);
}

constexpr uint64_t SaturatingMultiply(uint64_t a, uint64_t b) {
  return b != 0 && a > kSaturatedBytes / b ? kSaturatedBytes : a * b;
}

// The tensors of one call share a buffer, and whoever keeps one keeps it all. Whether that is
// better than copying `kept` of its `total` bytes.
constexpr bool WorthKeeping(uint64_t kept, uint64_t total) { return kept >= total - total / 8; }

inline void MakeExclusive(Tensor& tensor) {
  if (!tensor.IsExclusive()) tensor = tensor.Clone();
}

}  // namespace gradpool
