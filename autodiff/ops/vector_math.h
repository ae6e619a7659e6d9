// The routines that come from numerical libraries, whose headers are slow to compile.
#pragma once

#include <cstdint>

namespace gradpool::autodiff {

// For float and double. `out` may be `in`.
template <typename T>
void VectorExp(const T* in, T* out, int64_t count);
template <typename T>
void VectorTanh(const T* in, T* out, int64_t count);

// The product of an [m, k] matrix and a [k, n] one, either of which may be stored transposed.
struct Product {
  int64_t m;
  int64_t k;
  int64_t n;
  bool transpose_a = false;
  bool transpose_b = false;
  bool accumulate = false;  // Add to `out` instead of overwriting it.
};

// For float and double, all dense and row-major. It runs on the calling thread unless
// OPENBLAS_NUM_THREADS is set. Throws if a dimension is too large for BLAS.
template <typename T>
void Multiply(const Product& product, const T* a, const T* b, T* out);

}  // namespace gradpool::autodiff
