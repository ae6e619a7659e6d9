// Sums of chosen rows, which is all that pooling embeddings takes, forwards and backwards.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace gradpool::kernels {

struct RowSums {
  size_t width;  // Of a row, and of a sum.
  const float* rows;
  size_t row_stride;               // In floats.
  std::span<const int64_t> picks;  // Numbers of rows.
  const float* weights;            // For each pick, or null.
  // Where the picks of each sum begin, and then where the last one's end. They never fall.
  std::span<const int64_t> bounds;
  float* out;
  size_t out_stride;
  bool past_caches = false;  // As for CopyBytes.
};

// Writes sums [begin, end), each in the order of its picks. A sum of none is zeros.
void SumRows(const RowSums& sums, size_t begin, size_t end);

}  // namespace gradpool::kernels
