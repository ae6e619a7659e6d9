#include "autodiff/ops/vector_math.h"

#include <cblas.h>

#include <Eigen/Core>
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <limits>

#include "autodiff/fail.h"

namespace gradpool::autodiff {
namespace {

template <typename T>
using Array = Eigen::Array<T, Eigen::Dynamic, 1>;

// Workers are separate processes, and would slow each other down if each took every core.
void UseOneThreadByDefault() {
  [[maybe_unused]] static const bool done = [] {
    if (std::getenv("OPENBLAS_NUM_THREADS") == nullptr) openblas_set_num_threads(1);
    return true;
  }();
}

CBLAS_TRANSPOSE Flag(bool transpose) { return transpose ? CblasTrans : CblasNoTrans; }

}  // namespace

template <typename T>
void VectorExp(const T* in, T* out, int64_t count) {
  // Eigen clamps its argument, so it never gives 0. Blocks that come near a limit go to libm.
  constexpr T kLimit = sizeof(T) == sizeof(float) ? 87 : 708;
  constexpr int64_t kBlock = 64;
  for (int64_t done = 0; done < count; done += kBlock) {
    const int64_t size = std::min(kBlock, count - done);
    int ordinary = 0;
    for (int64_t i = done; i < done + size; ++i) ordinary += std::abs(in[i]) < kLimit;
    if (ordinary == size) {
      Array<T>::Map(out + done, size) = Array<T>::Map(in + done, size).exp();
    } else {
      std::transform(in + done, in + done + size, out + done, [](T x) { return std::exp(x); });
    }
  }
}

template <typename T>
void VectorTanh(const T* in, T* out, int64_t count) {
  Array<T>::Map(out, count) = Array<T>::Map(in, count).tanh();
}

template <typename T>
void Multiply(const Product& product, const T* a, const T* b, T* out) {
  const auto [m, k, n, transpose_a, transpose_b, accumulate] = product;
  if (m == 0 || n == 0 || k == 0) {
    if (!accumulate) std::fill_n(out, m * n, 0);
    return;
  }
  if (std::max({m, k, n}) > std::numeric_limits<blasint>::max()) {
    Fail("a matrix can have at most %d rows or columns", std::numeric_limits<blasint>::max());
  }
  UseOneThreadByDefault();
  constexpr auto kGemm = [] {
    if constexpr (std::is_same_v<T, float>) {
      return cblas_sgemm;
    } else {
      return cblas_dgemm;
    }
  }();
  kGemm(CblasRowMajor, Flag(transpose_a), Flag(transpose_b), m, n, k, 1, a, transpose_a ? m : k, b,
        transpose_b ? k : n, accumulate ? 1 : 0, out, n);
}

template void VectorExp(const float*, float*, int64_t);
template void VectorExp(const double*, double*, int64_t);
template void VectorTanh(const float*, float*, int64_t);
template void VectorTanh(const double*, double*, int64_t);
template void Multiply(const Product&, const float*, const float*, float*);
template void Multiply(const Product&, const double*, const double*, double*);

}  // namespace gradpool::autodiff
