// Loops over floats, in the widest vector instructions that this CPU has. They run on the calling
// thread. An output may be the very memory of an input.
#pragma once

#include <cstdint>
#include <numbers>

namespace gradpool::autodiff {

// The constants of Gelu: x * Phi(x), where Phi is the normal distribution or its approximation.
inline constexpr double kInverseSqrt2 = std::numbers::sqrt2 / 2;
inline constexpr double kSqrt2OverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
inline constexpr double kCubicTerm = 0.044715;
// Beyond this its slope is exactly 0 or 1, while powers of x would overflow and give NaN.
inline constexpr double kGeluIsStraight = 40;

// What an exponential costs, for ParallelFor.
inline constexpr int64_t kExpCost = 4;

// How to normalize each row.
struct Norm {
  int64_t width;
  double epsilon;
  bool centered;  // Layer norm takes the mean away and adds an offset. RMS norm has neither.
};

template <typename T>
struct VectorMath {
  // The log of the sum of a row's exponentials, in two terms so that the second is not rounded off.
  struct LogSum {
    T largest;
    T rest;
  };

  void (*exp)(const T* x, T* y, int64_t count);
  void (*log)(const T* x, T* y, int64_t count);
  void (*tanh)(const T* x, T* y, int64_t count);
  void (*sigmoid)(const T* x, T* y, int64_t count);
  void (*erf)(const T* x, T* y, int64_t count);
  void (*gelu)(bool approximate, const T* x, T* y, int64_t count);
  void (*gelu_grad)(bool approximate, const T* dy, const T* x, T* dx, int64_t count);
  void (*add_to_doubles)(const T* x, double* totals, int64_t count);

  // These take one row, which is not empty.
  LogSum (*log_sum_exp)(const T* x, int64_t width);
  void (*softmax)(const T* x, T* y, int64_t width);
  void (*log_softmax)(const T* x, T* y, int64_t width);
  void (*softmax_grad)(const T* dy, const T* y, T* dx, int64_t width);
  void (*log_softmax_grad)(const T* dy, const T* y, T* dx, int64_t width);
  void (*normalize)(const Norm& norm, const T* x, const T* scale, const T* offset, T* y);
  // Adds to `dscale` and `doffset`.
  void (*normalize_grad)(const Norm& norm, const T* dy, const T* x, const T* scale, T* dx,
                         T* dscale, T* doffset);
};

// For float and double.
template <typename T>
const VectorMath<T>& Vectorized();
template <>
const VectorMath<float>& Vectorized();
template <>
const VectorMath<double>& Vectorized();

}  // namespace gradpool::autodiff
