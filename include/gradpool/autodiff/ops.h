// The built-in ops. Each throws an Error that shows its inputs' types if they do not suit it.
//
// Arithmetic is in float32 or float64, and dtypes are never promoted. Broadcasting is NumPy's. A
// negative axis counts from the end. Indices and labels are int32 or int64.
#pragma once

#include <array>
#include <cstdint>

#include "gradpool/autodiff/attributes.h"
#include "gradpool/autodiff/value.h"

namespace gradpool::autodiff {

// Element by element. Neg, Abs, Sign and Square take integers too.

Value Neg(const Value& x);
Value Abs(const Value& x);  // The gradient at 0 is 0, as is Relu's.
Value Sign(const Value& x);
Value Square(const Value& x);
Value Sqrt(const Value& x);
Value Exp(const Value& x);
Value Log(const Value& x);
Value Erf(const Value& x);
Value Tanh(const Value& x);
Value Sigmoid(const Value& x);
Value Softplus(const Value& x);
Value Relu(const Value& x);
Value Gelu(const Value& x, bool approximate = false);

// With broadcasting. All but Div and Pow take integers too, which wrap around.

Value Add(const Value& x, const Value& y);
Value Sub(const Value& x, const Value& y);
Value Mul(const Value& x, const Value& y);
Value Div(const Value& x, const Value& y);
Value Pow(const Value& x, const Value& y);      // The gradient for y is 0 where x <= 0.
Value Maximum(const Value& x, const Value& y);  // On a tie x gets the gradient, as in Minimum.
Value Minimum(const Value& x, const Value& y);
Value Less(const Value& x, const Value& y);
Value Greater(const Value& x, const Value& y);
Value Equal(const Value& x, const Value& y);
// Both x and y are computed, and what is not chosen gets a gradient of zero, which turns to NaN if
// it then meets an infinite derivative. If computes one side only.
Value Select(const Value& condition, const Value& x, const Value& y);

// A constant scalar of `like`'s dtype. Throws if that is an integer type that cannot hold `number`.
Value ScalarLike(const Value& like, double number);

inline Value operator-(const Value& x) { return Neg(x); }

#define GRADPOOL_AUTODIFF_OPERATOR(symbol, Op)                                               \
  inline Value operator symbol(const Value& x, const Value& y) { return Op(x, y); }          \
  inline Value operator symbol(const Value& x, double y) { return Op(x, ScalarLike(x, y)); } \
  inline Value operator symbol(double x, const Value& y) { return Op(ScalarLike(y, x), y); }
GRADPOOL_AUTODIFF_OPERATOR(+, Add)
GRADPOOL_AUTODIFF_OPERATOR(-, Sub)
GRADPOOL_AUTODIFF_OPERATOR(*, Mul)
GRADPOOL_AUTODIFF_OPERATOR(/, Div)
GRADPOOL_AUTODIFF_OPERATOR(<, Less)
GRADPOOL_AUTODIFF_OPERATOR(>, Greater)
#undef GRADPOOL_AUTODIFF_OPERATOR

// Of one or more values of one shape.
Value AddN(ValueSpan terms);

// Products of matrices. In BatchMatMul the axes before the last two broadcast.

struct Transposed {
  bool a = false;
  bool b = false;
};
Value MatMul(const Value& a, const Value& b, Transposed transposed = {});
Value BatchMatMul(const Value& a, const Value& b, Transposed transposed = {});

// Reductions: over every axis, or over those given (so {} reduces nothing).

Value Sum(const Value& x);
Value Sum(const Value& x, const Ints& axes, bool keep_dims = false);
Value Mean(const Value& x);
Value Mean(const Value& x, const Ints& axes, bool keep_dims = false);
Value Max(const Value& x);  // Ties share the gradient equally.
Value Max(const Value& x, const Ints& axes, bool keep_dims = false);

// Moving elements, of any dtype.

Value Identity(const Value& x);  // Slices stay slices, both ways.
Value StopGradient(const Value& x);
Value Cast(const Value& x, DType to);
Value ZerosLike(const Value& x);
Value OnesLike(const Value& x);
// The length of an axis as an int64 scalar, for shapes that are unknown while tracing.
Value Dimension(const Value& x, int64_t axis);
Value Reshape(const Value& x, const Ints& shape);  // One entry may be -1.
Value Transpose(const Value& x, const Ints& perm);
Value Concat(ValueSpan parts, int64_t axis);
Values Split(const Value& x, int64_t axis, int64_t num_split);
Value Slice(const Value& x, const Ints& begin, const Ints& size);  // A size of -1 is "to the end".

// Rows and slices.

// The rows of `params` at `indices`, which may have any rank. The gradient is sparse.
Value Gather(const Value& params, const Value& indices);
// Adds row i of `data` to row ids[i] of zeros. A negative id drops the row.
Value UnsortedSegmentSum(const Value& data, const Value& ids, int64_t num_segments);
// Slices of a tensor shaped as `like`, with a row of `values` for each of `indices`.
Value MakeSlices(const Value& values, const Value& indices, const Value& like);
// The parts of slices, in order of index and with repeated indices summed.
Value IndicesOf(const Value& slices);
Value ValuesOf(const Value& slices);
// Each returns x itself if it has that layout already. A tensor becomes slices that name every row.
Value ToDense(const Value& x);
Value ToSlices(const Value& x);

// Neural networks.

Value Softmax(const Value& x);  // Over the last axis, as is LogSoftmax.
Value LogSoftmax(const Value& x);
// From logits [n, classes] and labels [n], the losses [n].
Value SparseSoftmaxCrossEntropyWithLogits(const Value& logits, const Value& labels);
Value SigmoidCrossEntropyWithLogits(const Value& logits, const Value& labels);

enum class Padding {
  kValid,  // None.
  kSame,   // Enough for ceil(length / stride) outputs, with the odd one at the end.
};
using HeightWidth = std::array<int64_t, 2>;

// Cross-correlates x [n, height, width, in] with filter [height, width, in, out].
Value Conv2D(const Value& x, const Value& filter, HeightWidth strides, Padding padding);
// On a tie the first maximum of a window gets the gradient.
Value MaxPool(const Value& x, HeightWidth window, HeightWidth strides, Padding padding);

}  // namespace gradpool::autodiff
