// Float32 in four and a half bits an element, as Int4Blocks in tensor.proto has it.
#pragma once

#include <cstdint>
#include <span>

#include "gradpool/tensor.h"

namespace gradpool {

struct Int4Blocks {
  static constexpr int64_t kElements = 32;  // Of a block, which has 16 bytes of codes.
  static constexpr int64_t NumBlocks(int64_t size) { return (size + kElements - 1) / kElements; }

  Tensor codes;   // int32[4 * blocks]
  Tensor scales;  // bfloat16[blocks]
};

// Biases and the like have few bytes to save, and much to lose.
inline constexpr int64_t kLeastWorthPacking = 1024;

// Takes finite values, and leaves in them what has not been packed.
Int4Blocks PackInt4(std::span<float> values);
// Requires the blocks of so many elements. Each comes out exact, and so the same on every CPU.
void Unpack(const Int4Blocks& packed, std::span<float> out);

}  // namespace gradpool
