#include "autodiff/ops/blas.h"

#include <cblas.h>

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <type_traits>

#include "autodiff/fail.h"
#include "autodiff/ops/parallel.h"
#include "gradpool/autodiff/threads.h"

namespace gradpool::autodiff {
namespace {

// OpenBLAS would take every core, on top of the threads that SetThreads asks for.
void KeepBlasToOneThread() {
  [[maybe_unused]] static const bool done = [] {
    if (std::getenv("OPENBLAS_NUM_THREADS") == nullptr) openblas_set_num_threads(1);
    return true;
  }();
}

CBLAS_TRANSPOSE BlasFlag(bool transpose) { return transpose ? CblasTrans : CblasNoTrans; }

Product WithStrides(Product p) {
  if (p.a_stride == 0) p.a_stride = p.transpose_a ? p.m : p.k;
  if (p.b_stride == 0) p.b_stride = p.transpose_b ? p.k : p.n;
  if (p.out_stride == 0) p.out_stride = p.n;
  return p;
}

}  // namespace

void CheckMatrixSide(int64_t length) {
  if (length > std::numeric_limits<blasint>::max()) {
    Fail("a matrix can have at most %d rows or columns", std::numeric_limits<blasint>::max());
  }
}

int64_t ProductCost(int64_t m, int64_t k, int64_t n) {
  constexpr double kTermsToAPass = 16;
  const double terms = static_cast<double>(m) * static_cast<double>(k) * static_cast<double>(n);
  return static_cast<int64_t>(std::min(terms / kTermsToAPass, 0x1p60));
}

template <typename T>
void MultiplyHere(const Product& product, const T* a, const T* b, T* out) {
  if (product.m == 0 || product.n == 0) return;
  const Product p = WithStrides(product);
  if (p.k == 0) {
    for (int64_t i = 0; !p.accumulate && i < p.m; ++i) std::fill_n(out + i * p.out_stride, p.n, 0);
    return;
  }
  KeepBlasToOneThread();
  constexpr auto kGemm = [] {
    if constexpr (std::is_same_v<T, float>) {
      return cblas_sgemm;
    } else {
      return cblas_dgemm;
    }
  }();
  kGemm(CblasRowMajor, BlasFlag(p.transpose_a), BlasFlag(p.transpose_b), p.m, p.n, p.k, p.scale, a,
        p.a_stride, b, p.b_stride, p.accumulate ? 1 : 0, out, p.out_stride);
}

template <typename T>
void Multiply(const Product& product, const T* a, const T* b, T* out) {
  if (product.m == 0 || product.n == 0 || product.k == 0) return MultiplyHere(product, a, b, out);
  CheckMatrixSide(std::max({product.m, product.k, product.n}));
  // Each part packs all of the operand that is not cut, so there are few, and that is the smaller.
  const Product whole = WithStrides(product);
  const bool by_rows = whole.m >= whole.n;
  const int64_t length = by_rows ? whole.m : whole.n;
  const int64_t parts = std::min<int64_t>(Threads(), length);
  ParallelFor(parts, ProductCost(whole.m, whole.k, whole.n) / parts, [&](int64_t from, int64_t to) {
    const int64_t first = length * from / parts;
    Product p = whole;
    (by_rows ? p.m : p.n) = length * to / parts - first;
    if (by_rows) {
      MultiplyHere(p, a + first * (p.transpose_a ? 1 : p.a_stride), b, out + first * p.out_stride);
    } else {
      MultiplyHere(p, a, b + first * (p.transpose_b ? p.b_stride : 1), out + first);
    }
  });
}

template void MultiplyHere(const Product&, const float*, const float*, float*);
template void MultiplyHere(const Product&, const double*, const double*, double*);
template void Multiply(const Product&, const float*, const float*, float*);
template void Multiply(const Product&, const double*, const double*, double*);

}  // namespace gradpool::autodiff
