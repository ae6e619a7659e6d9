// Loops over elements, in the widest vector instructions that this CPU has. They run on the calling
// thread, and need no alignment beyond the element's.
//
// Floats are computed in their "wide" type: float for float16, bfloat16 and float32, and double for
// float64. Where a function takes a dtype and a span, the span is of that dtype's wide type, and
// gives the number of elements. An output may be the very memory of an input.
#pragma once

#include <cstddef>
#include <span>

#include "gradpool/dtype.h"

namespace gradpool {

constexpr DType WideType(DType dtype) {
  return dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

// Calls `visitor(T{})`, where T is the wide type of a float dtype.
template <typename Visitor>
decltype(auto) VisitWideType(DType dtype, Visitor&& visitor) {
  if (dtype == DType::kFloat64) return visitor(double{});
  return visitor(float{});
}

namespace kernels {

// out = scale * in
void Load(DType dtype, const std::byte* in, float scale, std::span<float> out);
void Load(DType dtype, const std::byte* in, double scale, std::span<double> out);

// out += scale * in
void Accumulate(DType dtype, const std::byte* in, float scale, std::span<float> out);
void Accumulate(DType dtype, const std::byte* in, double scale, std::span<double> out);

// out = in, rounded to nearest with ties to even
void Store(std::span<const float> in, DType dtype, std::byte* out);
void Store(std::span<const double> in, DType dtype, std::byte* out);

// values /= divisor, which rounds better than multiplying by its reciprocal
void Divide(std::span<float> values, float divisor);
void Divide(std::span<double> values, double divisor);

// Summed in double, so the squares of large floats do not overflow.
double SumOfSquares(std::span<const float> values);
double SumOfSquares(std::span<const double> values);

// The sum of the squares of `count` floats, in their wide type and so as fast as they can be read.
// Not finite if an element is not, or if it overflows.
double RoughSquares(DType dtype, const std::byte* in, size_t count);

// Floats, and what to multiply them by.
struct Term {
  const std::byte* values;
  DType dtype;
  double scale;
};

// out = the sum of the terms' elements from `begin` on, in one pass, and with the bits that a Load
// and Accumulates would give. Requires a term. Only the first may be the memory of `out`.
void Sum(std::span<const Term> terms, size_t begin, std::span<float> out);
void Sum(std::span<const Term> terms, size_t begin, std::span<double> out);

// Sum, Divide and SumOfSquares in one pass.
double Mean(std::span<const Term> terms, size_t begin, float divisor, std::span<float> out);
double Mean(std::span<const Term> terms, size_t begin, double divisor, std::span<double> out);

// Whether none of `count` elements is NaN or infinite. True for a dtype that is not a float.
bool AllFinite(DType dtype, const std::byte* in, size_t count);

}  // namespace kernels
}  // namespace gradpool
