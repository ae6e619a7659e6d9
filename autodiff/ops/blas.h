// Products of matrices, from OpenBLAS.
#pragma once

#include <cstdint>

namespace gradpool::autodiff {

// The product of an [m, k] matrix and a [k, n] one, either of which may be stored transposed.
struct Product {
  int64_t m;
  int64_t k;
  int64_t n;
  bool transpose_a = false;
  bool transpose_b = false;
  bool accumulate = false;  // Add to `out` instead of overwriting it.
  double scale = 1;
  // How many elements apart the rows are stored. 0 stands for rows with nothing between them.
  int64_t a_stride = 0;
  int64_t b_stride = 0;
  int64_t out_stride = 0;
};

// Throws if a matrix cannot have so many rows or columns.
void CheckMatrixSide(int64_t length);

// What ParallelFor should take a product to cost.
int64_t ProductCost(int64_t m, int64_t k, int64_t n);

// For float and double, all row-major. This one runs on the calling thread, and requires
// dimensions and strides that have passed CheckMatrixSide.
template <typename T>
void MultiplyHere(const Product& product, const T* a, const T* b, T* out);

// Checks the dimensions, and spreads a large product over the threads.
template <typename T>
void Multiply(const Product& product, const T* a, const T* b, T* out);

}  // namespace gradpool::autodiff
