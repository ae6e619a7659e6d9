// The built-in ops. Each throws an Error that shows its inputs' types if they do not suit it.
//
// Arithmetic is in float32 or float64, and dtypes are never promoted. Broadcasting is NumPy's. A
// negative axis counts from the end. Indices and labels are int32 or int64.
#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <optional>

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
Value LessEqual(const Value& x, const Value& y);
Value GreaterEqual(const Value& x, const Value& y);
Value NotEqual(const Value& x, const Value& y);
// Both x and y are computed, and what is not chosen gets a gradient of zero, which turns to NaN if
// it then meets an infinite derivative. If computes one side only.
Value Select(const Value& condition, const Value& x, const Value& y);

// A constant scalar of `like`'s dtype. Throws if that is an integer type that cannot hold `number`.
Value ScalarLike(const Value& like, double number);

inline Value operator-(const Value& x) { return Neg(x); }

// With a number on either side. Comparisons give a Value of bools, and `x += y` rebinds x, so other
// copies of it keep what they had.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are operators.
#define GRADPOOL_AUTODIFF_WITH_NUMBER(name, Op)                                   \
  inline Value name(const Value& x, double y) { return Op(x, ScalarLike(x, y)); } \
  inline Value name(double x, const Value& y) { return Op(ScalarLike(y, x), y); }
#define GRADPOOL_AUTODIFF_OPERATOR(symbol, Op)                                      \
  inline Value operator symbol(const Value& x, const Value& y) { return Op(x, y); } \
  GRADPOOL_AUTODIFF_WITH_NUMBER(operator symbol, Op)
#define GRADPOOL_AUTODIFF_ARITHMETIC(symbol, assignment, Op)                             \
  GRADPOOL_AUTODIFF_OPERATOR(symbol, Op)                                                 \
  inline Value& operator assignment(Value & x, const Value & y) { return x = Op(x, y); } \
  inline Value& operator assignment(Value & x, double y) { return x = Op(x, ScalarLike(x, y)); }
// NOLINTEND(bugprone-macro-parentheses)
GRADPOOL_AUTODIFF_ARITHMETIC(+, +=, Add)
GRADPOOL_AUTODIFF_ARITHMETIC(-, -=, Sub)
GRADPOOL_AUTODIFF_ARITHMETIC(*, *=, Mul)
GRADPOOL_AUTODIFF_ARITHMETIC(/, /=, Div)
GRADPOOL_AUTODIFF_OPERATOR(<, Less)
GRADPOOL_AUTODIFF_OPERATOR(>, Greater)
GRADPOOL_AUTODIFF_OPERATOR(<=, LessEqual)
GRADPOOL_AUTODIFF_OPERATOR(>=, GreaterEqual)
GRADPOOL_AUTODIFF_OPERATOR(==, Equal)
GRADPOOL_AUTODIFF_OPERATOR(!=, NotEqual)
GRADPOOL_AUTODIFF_WITH_NUMBER(Maximum, Maximum)
GRADPOOL_AUTODIFF_WITH_NUMBER(Minimum, Minimum)
#undef GRADPOOL_AUTODIFF_ARITHMETIC
#undef GRADPOOL_AUTODIFF_OPERATOR
#undef GRADPOOL_AUTODIFF_WITH_NUMBER

Value Pow(const Value& x, double y);  // Squares and cubes are products, which are faster.
inline Value Pow(double x, const Value& y) { return Pow(ScalarLike(y, x), y); }

// Of one or more values of one shape.
Value AddN(ValueSpan terms);

// Products of matrices. In BatchMatMul the axes before the last two broadcast.

struct Transposed {
  bool a = false;
  bool b = false;
};
Value MatMul(const Value& a, const Value& b, Transposed transposed = {});
Value BatchMatMul(const Value& a, const Value& b, Transposed transposed = {});
// From x [..., in], kernel [in, out] and bias [out], x * kernel + bias as [..., out].
Value Linear(const Value& x, const Value& kernel);
Value Linear(const Value& x, const Value& kernel, const Value& bias);

// Reductions: over every axis, or over those given (so {} reduces nothing).

Value Sum(const Value& x);
Value Sum(const Value& x, const Ints& axes, bool keep_dims = false);
Value Mean(const Value& x);
Value Mean(const Value& x, const Ints& axes, bool keep_dims = false);
Value Max(const Value& x);  // Ties share the gradient equally.
Value Max(const Value& x, const Ints& axes, bool keep_dims = false);

// Over one axis. They are templates so that {} is not taken for axis 0.
Value Sum(const Value& x, std::signed_integral auto axis, bool keep_dims = false) {
  return Sum(x, Ints{axis}, keep_dims);
}
Value Mean(const Value& x, std::signed_integral auto axis, bool keep_dims = false) {
  return Mean(x, Ints{axis}, keep_dims);
}
Value Max(const Value& x, std::signed_integral auto axis, bool keep_dims = false) {
  return Max(x, Ints{axis}, keep_dims);
}

// Ranking and picking. Indices are int64. NaN is larger than any number, and the first of equals
// wins. All but ArgMax and Positions work along the last axis.

Value ArgMax(const Value& x, int64_t axis = -1);
struct Largest {
  Value values;  // In falling order.
  Value indices;
};
Largest TopK(const Value& x, int64_t k);
// From x [..., n] and indices [..., k], the elements [..., k] that each row's indices name.
Value TakeAlong(const Value& x, const Value& indices);
// Running sums of floats, from the first element or from the last.
Value CumSum(const Value& x, bool reverse = false);
// 0, 1, 2 and so on, for the length of an axis of x.
Value Positions(const Value& x, int64_t axis);

// Moving elements, of any dtype.

Value Identity(const Value& x);  // Slices stay slices, both ways.
Value StopGradient(const Value& x);
Value Cast(const Value& x, DType to);
Value ZerosLike(const Value& x);
Value OnesLike(const Value& x);
// The length of an axis as an int64 scalar, for shapes that are unknown while tracing.
Value Dimension(const Value& x, int64_t axis);
Value Reshape(const Value& x, const Ints& shape);  // One entry may be -1.
Value Reshape(const Value& x, const std::convertible_to<Shape> auto& shape) {
  const Shape& dims = shape;
  return Reshape(x, Ints(dims.begin(), dims.end()));
}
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

inline constexpr double kNormEpsilon = 1e-5;

// Over the last axis, for each element of which `scale` and `offset` have one.
// (x - mean) / sqrt(variance + epsilon) * scale + offset
Value LayerNorm(const Value& x, const Value& scale, const Value& offset,
                double epsilon = kNormEpsilon);
// x / sqrt(mean of squares + epsilon) * scale
Value RmsNorm(const Value& x, const Value& scale, double epsilon = kNormEpsilon);

struct AttentionOptions {
  int64_t heads = 1;    // They lie side by side in the last axis, of the inputs and of the output.
  bool causal = false;  // Query i sees only keys 0 to i. There must be as many of each.
  // Bools that broadcast to [..., queries, keys], true where a query may see a key. It holds for
  // all heads, and together with `causal`. A query that sees no key gives zeros.
  Value mask = {};
  std::optional<double> scale = {};  // Of the scores. By default 1 / sqrt(a head's width).
};

// From queries [..., n, width], keys [..., m, width] and values [..., m, out], the means
// [..., n, out] of the values, weighted by the softmax of each query's dot products with the keys.
Value Attention(const Value& queries, const Value& keys, const Value& values,
                const AttentionOptions& options = {});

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

// So that Relu(tensor) and tensor * 2 are found, as they are for a Value. They give constants.
namespace gradpool {
using autodiff::Neg, autodiff::Abs, autodiff::Sign, autodiff::Square, autodiff::Sqrt, autodiff::Exp,
    autodiff::Log, autodiff::Erf, autodiff::Tanh, autodiff::Sigmoid, autodiff::Softplus,
    autodiff::Relu, autodiff::Gelu, autodiff::Pow, autodiff::Maximum, autodiff::Minimum,
    autodiff::MatMul, autodiff::BatchMatMul, autodiff::Linear, autodiff::Sum, autodiff::Mean,
    autodiff::Max, autodiff::ArgMax, autodiff::TopK, autodiff::TakeAlong, autodiff::CumSum,
    autodiff::Cast, autodiff::ZerosLike, autodiff::OnesLike, autodiff::Reshape, autodiff::Transpose,
    autodiff::Gather, autodiff::Softmax, autodiff::LogSoftmax,
    autodiff::SparseSoftmaxCrossEntropyWithLogits, autodiff::SigmoidCrossEntropyWithLogits,
    autodiff::LayerNorm, autodiff::RmsNorm, autodiff::Attention, autodiff::Conv2D,
    autodiff::MaxPool, autodiff::operator+, autodiff::operator-, autodiff::operator*,
    autodiff::operator/, autodiff::operator<, autodiff::operator>, autodiff::operator<=,
    autodiff::operator>=;
}  // namespace gradpool
