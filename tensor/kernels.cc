#include "tensor/kernels.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "tensor/prefetch.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensor/kernels.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace gradpool::kernels::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// Calls `body(d, i)` with whole vectors, and then with single lanes for what is left.
template <typename T, typename Body>
HWY_INLINE void ForEachVector(size_t count, Body body) {
  const hn::ScalableTag<T> whole;
  size_t i = 0;
  for (; i + hn::Lanes(whole) <= count; i += hn::Lanes(whole)) body(whole, i);
  for (; i < count; ++i) body(hn::CappedTag<T, 1>(), i);
}

// Highway's 16-bit conversions neither round to even nor keep infinities on every target. They are
// used only where they are x86's instructions for float16, and integer arithmetic elsewhere.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2 && !defined(HWY_DISABLE_F16C)
constexpr bool kConvertsFloat16 = true;
#else
constexpr bool kConvertsFloat16 = false;
#endif

template <class D>
HWY_INLINE auto LoadWide(D d, const hn::TFromD<D>* in) {
  return hn::LoadU(d, in);
}

template <class D>
HWY_INLINE auto LoadBits(D /*d*/, const void* in) {
  return hn::PromoteTo(hn::RebindToUnsigned<D>(),
                       hn::LoadU(hn::Rebind<uint16_t, D>(), static_cast<const uint16_t*>(in)));
}

template <class D>
HWY_INLINE auto LoadWide(D d, const BFloat16* in) {
  return hn::BitCast(d, hn::ShiftLeft<16>(LoadBits(d, in)));
}

template <class D>
HWY_INLINE auto LoadWide(D d, const Float16* in) {
  if constexpr (kConvertsFloat16) {
    const auto* halves = reinterpret_cast<const hwy::float16_t*>(in);
    return hn::PromoteTo(d, hn::LoadU(hn::Rebind<hwy::float16_t, D>(), halves));
  }
  const hn::RebindToSigned<D> di;
  const auto bits = hn::BitCast(di, LoadBits(d, in));
  const auto rest = hn::And(bits, hn::Set(di, 0x7FFF));
  const auto normal = hn::Add(hn::ShiftLeft<13>(rest), hn::Set(di, 112 << 23));
  const auto special = hn::Or(normal, hn::Set(di, 0x7F800000));
  const auto tiny = hn::BitCast(di, hn::Mul(hn::ConvertTo(d, rest), hn::Set(d, 0x1p-24F)));
  auto magnitude = hn::IfThenElse(hn::Lt(rest, hn::Set(di, 0x400)), tiny, normal);
  magnitude = hn::IfThenElse(hn::Gt(rest, hn::Set(di, 0x7BFF)), special, magnitude);
  return hn::BitCast(d, hn::Or(magnitude, hn::ShiftLeft<16>(hn::Xor(bits, rest))));
}

// Drops the low kBits of non-negative lanes, to nearest with ties to even.
template <int kBits, class DI, class V>
HWY_INLINE V RoundOff(DI di, V bits) {
  const V odd = hn::And(hn::ShiftRight<kBits>(bits), hn::Set(di, 1));
  return hn::ShiftRight<kBits>(hn::Add(hn::Add(bits, odd), hn::Set(di, (1 << (kBits - 1)) - 1)));
}

template <bool kHalf>
void StoreNarrow(const float* in, uint16_t* out, size_t count) {
  ForEachVector<float>(count, [&](auto d, size_t i) HWY_ATTR {
    const hn::RebindToSigned<decltype(d)> di;
    const auto bits = hn::BitCast(di, hn::LoadU(d, in + i));
    const auto rest = hn::And(bits, hn::Set(di, 0x7FFFFFFF));
    if constexpr (kHalf && kConvertsFloat16) {
      const auto plain_nan = hn::Or(hn::Xor(bits, rest), hn::Set(di, 0x7FC00000));
      const auto value = hn::IfThenElse(hn::Gt(rest, hn::Set(di, 0x7F800000)), plain_nan, bits);
      const hn::Rebind<hwy::float16_t, decltype(d)> dh;
      hn::StoreU(hn::DemoteTo(dh, hn::BitCast(d, value)), dh,
                 reinterpret_cast<hwy::float16_t*>(out + i));
      return;
    }
    const auto number = hn::Min(rest, hn::Set(di, 0x7F800000));
    auto narrow = RoundOff<16>(di, number);
    if constexpr (kHalf) {
      const auto normal = hn::Sub(RoundOff<13>(di, number), hn::Set(di, 112 << 10));
      // Adding 0.5 makes the hardware round to a multiple of the smallest float16.
      const auto half = hn::Set(d, 0.5F);
      const auto tiny =
          hn::Sub(hn::BitCast(di, hn::Add(hn::BitCast(d, number), half)), hn::BitCast(di, half));
      narrow = hn::IfThenElse(hn::Lt(number, hn::Set(di, 113 << 23)), tiny,
                              hn::Min(normal, hn::Set(di, 0x7C00)));
    }
    narrow = hn::IfThenElse(hn::Gt(rest, number), hn::Set(di, kHalf ? 0x7E00 : 0x7FC0), narrow);
    const auto sign = hn::And(hn::ShiftRight<16>(bits), hn::Set(di, 0x8000));
    const hn::Rebind<uint16_t, decltype(d)> d16;
    hn::StoreU(hn::DemoteTo(d16, hn::Or(narrow, sign)), d16, out + i);
  });
}

void Narrow(const float* in, bool half, uint16_t* out, size_t count) {
  half ? StoreNarrow<true>(in, out, count) : StoreNarrow<false>(in, out, count);
}

// Calls `body` with `bytes` as a pointer to elements of `dtype`, whose wide type is T.
template <typename T, typename Body>
HWY_INLINE void WithElements(DType dtype, const std::byte* bytes, Body body) {
  if constexpr (std::is_same_v<T, float>) {
    if (HWY_UNLIKELY(dtype != DType::kFloat32)) {
      if (dtype == DType::kFloat16) return body(reinterpret_cast<const Float16*>(bytes));
      return body(reinterpret_cast<const BFloat16*>(bytes));
    }
  }
  body(reinterpret_cast<const T*>(bytes));
}

template <typename T>
HWY_NOINLINE void Scale(DType dtype, const std::byte* bytes, T scale, bool add, T* out,
                        size_t count) {
  WithElements<T>(dtype, bytes, [&](const auto* in) HWY_ATTR {
    if (add) {
      ForEachVector<T>(count, [=](auto d, size_t i) HWY_ATTR {
        const auto sum = hn::MulAdd(LoadWide(d, in + i), hn::Set(d, scale), hn::LoadU(d, out + i));
        hn::StoreU(sum, d, out + i);
      });
    } else {
      ForEachVector<T>(count, [=](auto d, size_t i) HWY_ATTR {
        hn::StoreU(hn::Mul(LoadWide(d, in + i), hn::Set(d, scale)), d, out + i);
      });
    }
  });
}

void ScaleFloats(DType dtype, const std::byte* in, float scale, bool add, std::span<float> out) {
  Scale(dtype, in, scale, add, out.data(), out.size());
}

void ScaleDoubles(const std::byte* in, double scale, bool add, std::span<double> out) {
  Scale(DType::kFloat64, in, scale, add, out.data(), out.size());
}

template <typename T>
HWY_INLINE void DivideAll(std::span<T> values, T divisor) {
  ForEachVector<T>(values.size(), [&](auto d, size_t i) HWY_ATTR {
    hn::StoreU(hn::Div(hn::LoadU(d, &values[i]), hn::Set(d, divisor)), d, &values[i]);
  });
}

void DivideFloats(std::span<float> values, float divisor) { DivideAll(values, divisor); }
void DivideDoubles(std::span<double> values, double divisor) { DivideAll(values, divisor); }

// Adds the squares of four vectors of doubles' worth of `values` to four sums, which hide the
// latency of the additions.
template <typename T, class V>
HWY_INLINE void AddSquares(const T* values, V& sum0, V& sum1, V& sum2, V& sum3) {
  const hn::ScalableTag<double> d;
  const auto add_square = [&](size_t vector, V& sum) HWY_ATTR {
    const auto loaded = hn::LoadU(hn::Rebind<T, decltype(d)>(), values + vector * hn::Lanes(d));
    if constexpr (std::is_same_v<T, float>) {
      const auto wide = hn::PromoteTo(d, loaded);
      sum = hn::MulAdd(wide, wide, sum);
    } else {
      sum = hn::MulAdd(loaded, loaded, sum);
    }
  };
  add_square(0, sum0);
  add_square(1, sum1);
  add_square(2, sum2);
  add_square(3, sum3);
}

template <class V>
HWY_INLINE double Total(V sum0, V sum1, V sum2, V sum3) {
  const hn::ScalableTag<double> d;
  return hn::GetLane(hn::SumOfLanes(d, hn::Add(hn::Add(sum0, sum1), hn::Add(sum2, sum3))));
}

template <typename T>
double Squares(std::span<const T> values) {
  const hn::ScalableTag<double> d;
  auto sum0 = hn::Zero(d), sum1 = sum0, sum2 = sum0, sum3 = sum0;
  size_t i = 0;
  for (; i + 4 * hn::Lanes(d) <= values.size(); i += 4 * hn::Lanes(d)) {
    AddSquares(&values[i], sum0, sum1, sum2, sum3);
  }
  double sum = Total(sum0, sum1, sum2, sum3);
  for (; i < values.size(); ++i) sum += static_cast<double>(values[i]) * values[i];
  return sum;
}

double SquareFloats(std::span<const float> values) { return Squares(values); }
double SquareDoubles(std::span<const double> values) { return Squares(values); }

template <typename T>
HWY_INLINE double WideSquares(DType dtype, const std::byte* bytes, size_t count) {
  double total = 0;
  WithElements<T>(dtype, bytes, [&](const auto* in) HWY_ATTR {
    const hn::ScalableTag<T> d;
    const size_t lanes = hn::Lanes(d);
    auto sum0 = hn::Zero(d), sum1 = sum0, sum2 = sum0, sum3 = sum0;
    const auto add = [&](size_t at, auto& sum) HWY_ATTR {
      const auto value = LoadWide(d, in + at);
      sum = hn::MulAdd(value, value, sum);
    };
    size_t i = 0;
    for (; i + 4 * lanes <= count; i += 4 * lanes) {
      add(i, sum0);
      add(i + lanes, sum1);
      add(i + 2 * lanes, sum2);
      add(i + 3 * lanes, sum3);
    }
    for (; i + lanes <= count; i += lanes) add(i, sum0);
    total = hn::GetLane(hn::SumOfLanes(d, hn::Add(hn::Add(sum0, sum1), hn::Add(sum2, sum3))));
    for (; i < count; ++i) {
      const double value = hn::GetLane(LoadWide(hn::CappedTag<T, 1>(), in + i));
      total += value * value;
    }
  });
  return total;
}

double SquareAny(DType dtype, const std::byte* in, size_t count) {
  return dtype == DType::kFloat64 ? WideSquares<double>(dtype, in, count)
                                  : WideSquares<float>(dtype, in, count);
}

// Adds a term's four vectors from element `at` on to four sums, or if kFirst begins them.
template <bool kFirst, class D, class V>
HWY_INLINE void AddTerm(D d, const Term& term, size_t at, V& sum0, V& sum1, V& sum2, V& sum3) {
  using T = hn::TFromD<D>;
  const V scale = hn::Set(d, static_cast<T>(term.scale));
  WithElements<T>(term.dtype, term.values, [&](const auto* in) HWY_ATTR {
    const auto* coming = reinterpret_cast<const std::byte*>(in + at) + kPrefetchBytes;
    for (size_t byte = 0; byte < 4 * hn::Lanes(d) * sizeof *in; byte += kCacheLine) {
      PrefetchLine(coming + byte);
    }
    const auto add = [&](size_t vector, V& sum) HWY_ATTR {
      const V value = LoadWide(d, in + at + vector * hn::Lanes(d));
      sum = kFirst ? hn::Mul(value, scale) : hn::MulAdd(value, scale, sum);
    };
    add(0, sum0);
    add(1, sum1);
    add(2, sum2);
    add(3, sum3);
  });
}

// Begins with `first`, from its start, and adds `others` from `begin` on. If kMean, it then divides
// and returns the sum of the squares.
template <bool kMean, typename T>
HWY_FLATTEN double AddUp(const Term first, std::span<const Term> others, size_t begin, T divisor,
                         std::span<T> out) {
  const hn::ScalableTag<T> d;
  const hn::ScalableTag<double> doubles;
  const size_t lanes = hn::Lanes(d);
  auto squares0 = hn::Zero(doubles), squares1 = squares0, squares2 = squares0, squares3 = squares0;
  size_t i = 0;
  for (; i + 4 * lanes <= out.size(); i += 4 * lanes) {
    auto sum0 = hn::Zero(d), sum1 = sum0, sum2 = sum0, sum3 = sum0;
    AddTerm<true>(d, first, i, sum0, sum1, sum2, sum3);
    for (const Term& term : others) AddTerm<false>(d, term, begin + i, sum0, sum1, sum2, sum3);
    const auto store = [&](size_t vector, auto sum) HWY_ATTR {
      if (kMean && divisor != 1) sum = hn::Div(sum, hn::Set(d, divisor));
      hn::StoreU(sum, d, &out[i + vector * lanes]);
    };
    store(0, sum0);
    store(1, sum1);
    store(2, sum2);
    store(3, sum3);
    for (size_t at = 0; kMean && at < 4 * lanes; at += 4 * hn::Lanes(doubles)) {
      AddSquares(&out[i + at], squares0, squares1, squares2, squares3);
    }
  }
  const double squares = kMean ? Total(squares0, squares1, squares2, squares3) : 0;
  if (i == out.size()) return squares;

  const std::span<T> rest = out.subspan(i);
  const auto add_rest = [&](const Term& term, size_t at, bool add) HWY_ATTR {
    Scale(term.dtype, term.values + at * SizeOf(term.dtype), static_cast<T>(term.scale), add,
          rest.data(), rest.size());
  };
  add_rest(first, i, false);
  for (const Term& term : others) add_rest(term, begin + i, true);
  if (!kMean) return 0;
  DivideAll(rest, divisor);
  return squares + Squares<T>(rest);
}

template <typename T>
HWY_INLINE double AddInGroups(std::span<const Term> terms, size_t begin, const T* divisor,
                              std::span<T> out) {
  // More arrays at once would evict each other from the first-level cache.
  constexpr size_t kMostOthers = 7;
  Term first = terms.front();
  first.values += begin * SizeOf(first.dtype);
  for (terms = terms.subspan(1); terms.size() > kMostOthers; terms = terms.subspan(kMostOthers)) {
    AddUp<false>(first, terms.first(kMostOthers), begin, T{1}, out);
    first = {std::as_bytes(out).data(), DTypeOf<T>(), 1};
  }
  if (divisor == nullptr) return AddUp<false>(first, terms, begin, T{1}, out);
  return AddUp<true>(first, terms, begin, *divisor, out);
}

double AddFloats(std::span<const Term> terms, size_t begin, const float* divisor,
                 std::span<float> out) {
  return AddInGroups(terms, begin, divisor, out);
}

double AddDoubles(std::span<const Term> terms, size_t begin, const double* divisor,
                  std::span<double> out) {
  return AddInGroups(terms, begin, divisor, out);
}

// A float is not finite when its exponent is all ones. Adding one to such an exponent, and to no
// other, carries into the sign bit.
template <typename Bits>
HWY_INLINE bool NoFullExponent(const std::byte* bytes, size_t count, Bits exponent) {
  const auto* in = reinterpret_cast<const Bits*>(bytes);
  const auto one = static_cast<Bits>(exponent & ~(exponent << 1));
  const hn::ScalableTag<Bits> d;
  auto carries = hn::Zero(d);
  size_t i = 0;
  for (; i + hn::Lanes(d) <= count; i += hn::Lanes(d)) {
    const auto field = hn::And(hn::LoadU(d, in + i), hn::Set(d, exponent));
    carries = hn::Or(carries, hn::Add(field, hn::Set(d, one)));
  }
  for (; i < count; ++i) {
    Bits bits;
    std::memcpy(&bits, in + i, sizeof bits);
    if ((bits & exponent) == exponent) return false;
  }
  return hn::AllFalse(d, hn::TestBit(carries, hn::Set(d, static_cast<Bits>(exponent + one))));
}

bool Finite(DType dtype, const std::byte* in, size_t count) {
  switch (dtype) {
    case DType::kFloat16:
      return NoFullExponent<uint16_t>(in, count, 0x7C00);
    case DType::kBFloat16:
      return NoFullExponent<uint16_t>(in, count, 0x7F80);
    case DType::kFloat32:
      return NoFullExponent<uint32_t>(in, count, 0x7F800000);
    case DType::kFloat64:
      return NoFullExponent<uint64_t>(in, count, uint64_t{0x7FF} << 52);
    default:
      return true;
  }
}

}  // namespace gradpool::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradpool::kernels {

HWY_EXPORT(ScaleFloats);
HWY_EXPORT(ScaleDoubles);
HWY_EXPORT(Narrow);
HWY_EXPORT(DivideFloats);
HWY_EXPORT(DivideDoubles);
HWY_EXPORT(SquareFloats);
HWY_EXPORT(SquareDoubles);
HWY_EXPORT(SquareAny);
HWY_EXPORT(AddFloats);
HWY_EXPORT(AddDoubles);
HWY_EXPORT(Finite);

void Load(DType dtype, const std::byte* in, float scale, std::span<float> out) {
  HWY_DYNAMIC_DISPATCH(ScaleFloats)(dtype, in, scale, false, out);
}

void Load(DType /*dtype*/, const std::byte* in, double scale, std::span<double> out) {
  HWY_DYNAMIC_DISPATCH(ScaleDoubles)(in, scale, false, out);
}

void Accumulate(DType dtype, const std::byte* in, float scale, std::span<float> out) {
  HWY_DYNAMIC_DISPATCH(ScaleFloats)(dtype, in, scale, true, out);
}

void Accumulate(DType /*dtype*/, const std::byte* in, double scale, std::span<double> out) {
  HWY_DYNAMIC_DISPATCH(ScaleDoubles)(in, scale, true, out);
}

void Store(std::span<const float> in, DType dtype, std::byte* out) {
  if (dtype == DType::kFloat32) {
    if (!in.empty()) std::memmove(out, in.data(), in.size_bytes());
    return;
  }
  auto* bits = reinterpret_cast<uint16_t*>(out);
  HWY_DYNAMIC_DISPATCH(Narrow)(in.data(), dtype == DType::kFloat16, bits, in.size());
}

void Store(std::span<const double> in, DType /*dtype*/, std::byte* out) {
  if (!in.empty()) std::memmove(out, in.data(), in.size_bytes());
}

void Divide(std::span<float> values, float divisor) {
  HWY_DYNAMIC_DISPATCH(DivideFloats)(values, divisor);
}

void Divide(std::span<double> values, double divisor) {
  HWY_DYNAMIC_DISPATCH(DivideDoubles)(values, divisor);
}

double SumOfSquares(std::span<const float> values) {
  return HWY_DYNAMIC_DISPATCH(SquareFloats)(values);
}

double SumOfSquares(std::span<const double> values) {
  return HWY_DYNAMIC_DISPATCH(SquareDoubles)(values);
}

double RoughSquares(DType dtype, const std::byte* in, size_t count) {
  return HWY_DYNAMIC_DISPATCH(SquareAny)(dtype, in, count);
}

void Sum(std::span<const Term> terms, size_t begin, std::span<float> out) {
  HWY_DYNAMIC_DISPATCH(AddFloats)(terms, begin, nullptr, out);
}

void Sum(std::span<const Term> terms, size_t begin, std::span<double> out) {
  HWY_DYNAMIC_DISPATCH(AddDoubles)(terms, begin, nullptr, out);
}

double Mean(std::span<const Term> terms, size_t begin, float divisor, std::span<float> out) {
  return HWY_DYNAMIC_DISPATCH(AddFloats)(terms, begin, &divisor, out);
}

double Mean(std::span<const Term> terms, size_t begin, double divisor, std::span<double> out) {
  return HWY_DYNAMIC_DISPATCH(AddDoubles)(terms, begin, &divisor, out);
}

bool AllFinite(DType dtype, const std::byte* in, size_t count) {
  return HWY_DYNAMIC_DISPATCH(Finite)(dtype, in, count);
}

}  // namespace gradpool::kernels
#endif
