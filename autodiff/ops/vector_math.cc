#include "autodiff/ops/vector_math.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "autodiff/ops/vector_math.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace gradpool::autodiff::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

template <typename T>
struct Loops {
  using D = hn::ScalableTag<T>;
  using V = hn::Vec<D>;
  using LogSum = typename VectorMath<T>::LogSum;
  static constexpr bool kIsFloat = sizeof(T) == sizeof(float);
  // ln 2 in two parts. The first has so few bits that its multiples are exact.
  static constexpr double kLn2High = 0x1.63p-1;
  static constexpr double kLn2Low = -2.1219444005469058277e-4;
  static constexpr T kInfinity = std::numeric_limits<T>::infinity();

  static HWY_INLINE V All(double value) { return hn::Set(D(), static_cast<T>(value)); }
  static HWY_INLINE T Total(V v) { return hn::GetLane(hn::SumOfLanes(D(), v)); }

  // A whole vector's place in some arrays.
  struct Whole {
    int64_t first;

    HWY_INLINE V Load(const T* in, T /*filler*/ = 0) const { return hn::LoadU(D(), in + first); }
    HWY_INLINE void Store(V v, T* out) const { hn::StoreU(v, D(), out + first); }
  };

  // The place of what is left over. It gets the same arithmetic, and so the same bits.
  struct Rest {
    int64_t first;
    int64_t count;

    HWY_INLINE V Load(const T* in, T filler = 0) const {
      HWY_ALIGN T lanes[hn::MaxLanes(D())];
      hn::Store(hn::Set(D(), filler), D(), lanes);
      std::copy_n(in + first, count, lanes);
      return hn::Load(D(), lanes);
    }
    HWY_INLINE void Store(V v, T* out) const {
      HWY_ALIGN T lanes[hn::MaxLanes(D())];
      hn::Store(v, D(), lanes);
      std::copy_n(lanes, count, out + first);
    }
  };

  template <typename Body>
  static HWY_INLINE void ForEachVector(int64_t count, Body body) {
    const auto lanes = static_cast<int64_t>(hn::Lanes(D()));
    int64_t i = 0;
    for (; i + lanes <= count; i += lanes) body(Whole{i});
    if (i < count) body(Rest{i, count - i});
  }

  static constexpr double Factorial(int n) { return n < 2 ? 1 : n * Factorial(n - 1); }

  // The Taylor series of e^r from the term of r^kPower on, over that power.
  template <int kPower>
  static HWY_INLINE V ExpSeries(V r) {
    constexpr double kCoefficient = 1 / Factorial(kPower);
    if constexpr (kPower == (kIsFloat ? 7 : 13)) {
      return All(kCoefficient);
    } else {
      return hn::MulAdd(ExpSeries<kPower + 1>(r), r, All(kCoefficient));
    }
  }

  // The same for erf(x) / x, in powers of r = -x^2. It is enough for floats up to 1.
  template <int kPower>
  static HWY_INLINE V ErfSeries(V r) {
    constexpr double kCoefficient =
        2 * std::numbers::inv_sqrtpi / Factorial(kPower) / (2 * kPower + 1);
    if constexpr (kPower == 10) {
      return All(kCoefficient);
    } else {
      return hn::MulAdd(ErfSeries<kPower + 1>(r), r, All(kCoefficient));
    }
  }

  // Finds the whole number n for which r = x - n ln 2 is smallest, and gives e^r - 1.
  static HWY_INLINE V ReducedExpM1(V x, V& n) {
    n = hn::Round(hn::Mul(x, All(std::numbers::log2e)));
    const V r = hn::NegMulAdd(n, All(kLn2Low), hn::NegMulAdd(n, All(kLn2High), x));
    return hn::MulAdd(hn::Mul(r, r), ExpSeries<2>(r), r);
  }

  // For a whole n that gives a normal number. The addition leaves the exponent in the lowest bits.
  static HWY_INLINE V PowerOfTwo(V n) {
    const V biased = hn::Add(n, All(kIsFloat ? 0x1p23 + 127 : 0x1p52 + 1023));
    const auto bits = hn::BitCast(hn::RebindToUnsigned<D>(), biased);
    return hn::BitCast(D(), hn::ShiftLeft<std::numeric_limits<T>::digits - 1>(bits));
  }

  static HWY_INLINE V ExpOf(V x) {
    const auto in_range = hn::Lt(hn::Abs(x), All(kIsFloat ? 104 : 746));
    V n;
    const V fraction = hn::Add(ReducedExpM1(hn::IfThenElseZero(in_range, x), n), All(1));
    // In two factors, since 2^n itself may not be a normal number.
    const V half = hn::Round(hn::Mul(n, All(0.5)));
    const V y = hn::Mul(hn::Mul(fraction, PowerOfTwo(half)), PowerOfTwo(hn::Sub(n, half)));
    const V limit = hn::IfThenZeroElse(hn::Lt(x, All(0)), hn::Add(x, All(kInfinity)));
    return hn::IfThenElse(in_range, y, limit);
  }

  // The series of 2 atanh(s) / s in powers of z = s^2, as ExpSeries has that of e^r.
  template <int kPower>
  static HWY_INLINE V AtanhSeries(V z) {
    constexpr double kCoefficient = 2.0 / (2 * kPower + 1);
    if constexpr (kPower == (kIsFloat ? 4 : 10)) {
      return All(kCoefficient);
    } else {
      return hn::MulAdd(AtanhSeries<kPower + 1>(z), z, All(kCoefficient));
    }
  }

  // Writes a positive x as 2^n * m, with m between the square roots of 1/2 and 2, and gives m.
  static HWY_INLINE V Mantissa(V x, V& n) {
    using U = hn::RebindToUnsigned<D>;
    using Bits = hn::TFromD<U>;
    constexpr int kDigits = std::numeric_limits<T>::digits - 1;
    constexpr auto kLeast = std::bit_cast<Bits>(static_cast<T>(kInverseSqrt2));
    const auto is_tiny = hn::Lt(x, All(std::numeric_limits<T>::min()));
    const V normal = hn::Mul(x, hn::IfThenElse(is_tiny, All(0x1p64), All(1)));
    const auto bits =
        hn::Add(hn::BitCast(U(), normal), hn::Set(U(), std::bit_cast<Bits>(T{1}) - kLeast));
    // As in PowerOfTwo, the lowest bits of this number count in ones.
    const V whole = All(kIsFloat ? 0x1p23 : 0x1p52);
    const V biased = hn::Sub(hn::Or(hn::BitCast(D(), hn::ShiftRight<kDigits>(bits)), whole), whole);
    constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
    n = hn::Sub(biased, hn::IfThenElse(is_tiny, All(kBias + 64), All(kBias)));
    const auto fraction = hn::And(bits, hn::Set(U(), (Bits{1} << kDigits) - 1));
    return hn::BitCast(D(), hn::Add(fraction, hn::Set(U(), kLeast)));
  }

  static HWY_INLINE V LogOf(V x) {
    V n;
    const V f = hn::Sub(Mantissa(x, n), All(1));
    // ln(1 + f) is 2 atanh(s), whose first term 2s is f - sf.
    const V s = hn::Div(f, hn::Add(f, All(2)));
    const V z = hn::Mul(s, s);
    const V near_one = hn::NegMulAdd(s, hn::NegMulAdd(z, AtanhSeries<1>(z), f), f);
    const V y = hn::MulAdd(n, All(kLn2High), hn::MulAdd(n, All(kLn2Low), near_one));
    const V no_log = hn::IfThenElse(hn::Eq(x, All(0)), All(-kInfinity),
                                    All(std::numeric_limits<T>::quiet_NaN()));
    return hn::IfThenElse(hn::Gt(x, All(0)), hn::IfThenElse(hn::Lt(x, All(kInfinity)), y, x),
                          no_log);
  }

  // NaN stays NaN, which Min and Max do not promise. For AVX-512, clang 22 miscompiles a CopySign
  // inside an IfThenElse, so this file has none.
  static HWY_INLINE V Clamped(V x, double bound) {
    const V capped = hn::IfThenElse(hn::Gt(x, All(bound)), All(bound), x);
    return hn::IfThenElse(hn::Lt(x, All(-bound)), All(-bound), capped);
  }

  static HWY_INLINE V TanhOf(V x) {
    const V size = hn::Abs(Clamped(x, 20));
    V n;
    const V reduced = ReducedExpM1(hn::Add(size, size), n);
    const V power = PowerOfTwo(n);
    const V grown = hn::MulAdd(power, reduced, hn::Sub(power, All(1)));
    return hn::CopySign(hn::Div(grown, hn::Add(grown, All(2))), x);
  }

  static HWY_INLINE V SigmoidOf(V x) { return hn::Div(All(1), hn::Add(ExpOf(hn::Neg(x)), All(1))); }

  // The normal distribution at x, and in `density` its derivative.
  static HWY_INLINE V Normal(V x, V& density) {
    const V bell = ExpOf(hn::Mul(hn::Mul(x, x), All(-0.5)));
    density = hn::Mul(bell, All(kSqrt2OverPi / 2));
    if constexpr (kIsFloat) {
      // Abramowitz and Stegun's formula 7.1.26, whose error is no more than a float's rounding.
      const V t = hn::Div(All(1), hn::MulAdd(hn::Abs(x), All(0.3275911 * kInverseSqrt2), All(1)));
      V series = hn::MulAdd(All(1.061405429 / 2), t, All(-1.453152027 / 2));
      series = hn::MulAdd(series, t, All(1.421413741 / 2));
      series = hn::MulAdd(series, t, All(-0.284496736 / 2));
      series = hn::MulAdd(series, t, All(0.254829592 / 2));
      const V tail = hn::Mul(hn::Mul(series, t), bell);
      return hn::IfThenElse(hn::Lt(x, All(0)), tail, hn::Sub(All(1), tail));
    } else {
      HWY_ALIGN T lanes[hn::MaxLanes(D())];
      hn::Store(x, D(), lanes);
      for (size_t i = 0; i < hn::Lanes(D()); ++i) {
        lanes[i] = std::erfc(-kInverseSqrt2 * lanes[i]) / 2;
      }
      return hn::Load(D(), lanes);
    }
  }

  // The same for the approximation, in which (1 + tanh u) / 2 is the sigmoid of 2u.
  static HWY_INLINE V NearlyNormal(V x, V& density) {
    constexpr double kLinear = 2 * kSqrt2OverPi;
    const V square = hn::Mul(x, x);
    const V y = SigmoidOf(hn::Mul(x, hn::MulAdd(square, All(kLinear * kCubicTerm), All(kLinear))));
    const V inner = hn::MulAdd(square, All(3 * kLinear * kCubicTerm), All(kLinear));
    density = hn::Mul(hn::NegMulAdd(y, y, y), inner);
    return y;
  }

  static void Exp(const T* x, T* y, int64_t count) {
    ForEachVector(count, [=](auto at) HWY_ATTR { at.Store(ExpOf(at.Load(x)), y); });
  }

  static void Log(const T* x, T* y, int64_t count) {
    ForEachVector(count, [=](auto at) HWY_ATTR { at.Store(LogOf(at.Load(x)), y); });
  }

  static void Tanh(const T* x, T* y, int64_t count) {
    ForEachVector(count, [=](auto at) HWY_ATTR { at.Store(TanhOf(at.Load(x)), y); });
  }

  static void Sigmoid(const T* x, T* y, int64_t count) {
    ForEachVector(count, [=](auto at) HWY_ATTR { at.Store(SigmoidOf(at.Load(x)), y); });
  }

  static void Erf(const T* x, T* y, int64_t count) {
    if constexpr (kIsFloat) {
      ForEachVector(count, [=](auto at) HWY_ATTR {
        const V in = at.Load(x);
        V unused;
        const V tail = Normal(hn::Mul(hn::Abs(in), All(-std::numbers::sqrt2)), unused);
        const V far = hn::NegMulAdd(All(2), tail, All(1));
        // Near 0 that subtraction would lose every digit.
        const V near = hn::Mul(in, ErfSeries<0>(hn::Mul(in, hn::Neg(in))));
        at.Store(hn::CopySign(hn::IfThenElse(hn::Lt(hn::Abs(in), All(1)), near, far), in), y);
      });
    } else {
      std::transform(x, x + count, y, [](T value) { return std::erf(value); });
    }
  }

  static void Gelu(bool approximate, const T* x, T* y, int64_t count) {
    ForEachVector(count, [=](auto at) HWY_ATTR {
      const V in = at.Load(x);
      V unused;
      at.Store(hn::Mul(in, approximate ? NearlyNormal(in, unused) : Normal(in, unused)), y);
    });
  }

  static void GeluGrad(bool approximate, const T* dy, const T* x, T* dx, int64_t count) {
    ForEachVector(count, [=](auto at) HWY_ATTR {
      const V in = Clamped(at.Load(x), kGeluIsStraight);
      V density;
      const V share = approximate ? NearlyNormal(in, density) : Normal(in, density);
      at.Store(hn::Mul(at.Load(dy), hn::MulAdd(in, density, share)), dx);
    });
  }

  // The compiler vectorises this, for each instruction set.
  static void AddToDoubles(const T* x, double* totals, int64_t count) {
    for (int64_t i = 0; i < count; ++i) totals[i] += x[i];
  }

  // It may overlook a NaN, which then shows in the sum of the exponentials.
  static HWY_INLINE V Largest(const T* x, int64_t width) {
    V largest = All(-kInfinity);
    ForEachVector(width,
                  [&](auto at) HWY_ATTR { largest = hn::Max(largest, at.Load(x, -kInfinity)); });
    return hn::MaxOfLanes(D(), largest);
  }

  static LogSum LogSumExp(const T* x, int64_t width) {
    const V largest = Largest(x, width);
    V sum = All(0);
    ForEachVector(width, [&](auto at) HWY_ATTR {
      sum = hn::Add(sum, ExpOf(hn::Sub(at.Load(x, -kInfinity), largest)));
    });
    return {hn::GetLane(largest), std::log(Total(sum))};
  }

  static void Softmax(const T* x, T* y, int64_t width) {
    const V largest = Largest(x, width);
    V sum = All(0);
    ForEachVector(width, [&](auto at) HWY_ATTR {
      const V power = ExpOf(hn::Sub(at.Load(x, -kInfinity), largest));
      sum = hn::Add(sum, power);
      at.Store(power, y);
    });
    const V factor = All(1 / Total(sum));
    ForEachVector(width, [&](auto at) HWY_ATTR { at.Store(hn::Mul(at.Load(y), factor), y); });
  }

  static void LogSoftmax(const T* x, T* y, int64_t width) {
    const LogSum sum = LogSumExp(x, width);
    ForEachVector(width, [=](auto at) HWY_ATTR {
      at.Store(hn::Sub(hn::Sub(at.Load(x), All(sum.largest)), All(sum.rest)), y);
    });
  }

  static HWY_INLINE T RowSum(const T* x, int64_t width) {
    V sum = All(0);
    ForEachVector(width, [&](auto at) HWY_ATTR { sum = hn::Add(sum, at.Load(x)); });
    return Total(sum);
  }

  static void SoftmaxGrad(const T* dy, const T* y, T* dx, int64_t width) {
    V dot = All(0);
    ForEachVector(width, [&](auto at) HWY_ATTR { dot = hn::MulAdd(at.Load(dy), at.Load(y), dot); });
    dot = hn::SumOfLanes(D(), dot);
    ForEachVector(width, [&](auto at) HWY_ATTR {
      at.Store(hn::Mul(at.Load(y), hn::Sub(at.Load(dy), dot)), dx);
    });
  }

  static void LogSoftmaxGrad(const T* dy, const T* y, T* dx, int64_t width) {
    const V sum = All(RowSum(dy, width));
    ForEachVector(width, [&](auto at) HWY_ATTR {
      at.Store(hn::NegMulAdd(ExpOf(at.Load(y)), sum, at.Load(dy)), dx);
    });
  }

  // A row is normalized as (x - mean) * factor.
  struct Moments {
    T mean;
    T factor;
  };

  // In two passes, since the mean of the squares loses the variance of a row that is far from 0.
  static HWY_INLINE Moments MomentsOf(const Norm& norm, const T* x) {
    const auto count = static_cast<T>(norm.width);
    const T mean = norm.centered ? RowSum(x, norm.width) / count : 0;
    V squares = All(0);
    ForEachVector(norm.width, [&](auto at) HWY_ATTR {
      const V deviation = hn::Sub(at.Load(x, mean), All(mean));
      squares = hn::MulAdd(deviation, deviation, squares);
    });
    return {mean, 1 / std::sqrt(Total(squares) / count + static_cast<T>(norm.epsilon))};
  }

  template <typename Place>
  static HWY_INLINE V Normalized(Place at, const T* x, Moments moments) {
    return hn::Mul(hn::Sub(at.Load(x, moments.mean), All(moments.mean)), All(moments.factor));
  }

  static void Normalize(const Norm& norm, const T* x, const T* scale, const T* offset, T* y) {
    const Moments moments = MomentsOf(norm, x);
    ForEachVector(norm.width, [=, centered = norm.centered](auto at) HWY_ATTR {
      const V shift = centered ? at.Load(offset) : All(0);
      at.Store(hn::MulAdd(Normalized(at, x, moments), at.Load(scale), shift), y);
    });
  }

  static void NormalizeGrad(const Norm& norm, const T* dy, const T* x, const T* scale, T* dx,
                            T* dscale, T* doffset) {
    const Moments moments = MomentsOf(norm, x);
    const bool centered = norm.centered;
    V sum = All(0);
    V dot = All(0);
    ForEachVector(norm.width, [&](auto at) HWY_ATTR {
      const V upstream = at.Load(dy);
      const V unit = Normalized(at, x, moments);
      const V scaled = hn::Mul(upstream, at.Load(scale));
      sum = hn::Add(sum, scaled);
      dot = hn::MulAdd(scaled, unit, dot);
      at.Store(hn::MulAdd(upstream, unit, at.Load(dscale)), dscale);
      if (centered) at.Store(hn::Add(upstream, at.Load(doffset)), doffset);
    });
    const auto count = static_cast<T>(norm.width);
    const V mean = All(centered ? Total(sum) / count : 0);
    const V along = All(Total(dot) / count);
    ForEachVector(norm.width, [&](auto at) HWY_ATTR {
      const V scaled = hn::MulSub(at.Load(dy), at.Load(scale), mean);
      const V across = hn::NegMulAdd(Normalized(at, x, moments), along, scaled);
      at.Store(hn::Mul(across, All(moments.factor)), dx);
    });
  }

  static constexpr VectorMath<T> kTable = {.exp = Exp,
                                           .log = Log,
                                           .tanh = Tanh,
                                           .sigmoid = Sigmoid,
                                           .erf = Erf,
                                           .gelu = Gelu,
                                           .gelu_grad = GeluGrad,
                                           .add_to_doubles = AddToDoubles,
                                           .log_sum_exp = LogSumExp,
                                           .softmax = Softmax,
                                           .log_softmax = LogSoftmax,
                                           .softmax_grad = SoftmaxGrad,
                                           .log_softmax_grad = LogSoftmaxGrad,
                                           .normalize = Normalize,
                                           .normalize_grad = NormalizeGrad};
};

const VectorMath<float>* FloatLoops() { return &Loops<float>::kTable; }
const VectorMath<double>* DoubleLoops() { return &Loops<double>::kTable; }

}  // namespace gradpool::autodiff::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradpool::autodiff {

HWY_EXPORT(FloatLoops);
HWY_EXPORT(DoubleLoops);

template <>
const VectorMath<float>& Vectorized() {
  return *HWY_DYNAMIC_DISPATCH(FloatLoops)();
}

template <>
const VectorMath<double>& Vectorized() {
  return *HWY_DYNAMIC_DISPATCH(DoubleLoops)();
}

}  // namespace gradpool::autodiff
#endif
