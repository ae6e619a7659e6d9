#include "tensor/row_sums.h"

#include <algorithm>

#include "tensor/prefetch.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensor/row_sums.cc"
#include "hwy/cache_control.h"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace gradpool::kernels::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

constexpr size_t kFloatsInLine = kCacheLine / sizeof(float);

// Writes kVectors vectors of one sum, from `column` on. They stay in registers until they are
// whole, and are arguments because Arm's scalable vectors cannot lie in an array.
template <size_t kVectors, class D, class... V>
HWY_INLINE void SumColumns(D d, const RowSums& sums, size_t number, size_t column, V... totals) {
  if constexpr (sizeof...(V) < kVectors) {
    SumColumns<kVectors>(d, sums, number, column, totals..., hn::Zero(d));
  } else {
    constexpr size_t kPicksAhead = 12;
    const size_t lanes = hn::Lanes(d);
    const auto row_of = [&](size_t pick) {
      return sums.rows + sums.picks[pick] * sums.row_stride + column;
    };
    for (size_t pick = sums.bounds[number], end = sums.bounds[number + 1]; pick < end; ++pick) {
      const float* coming = row_of(std::min(pick + kPicksAhead, sums.picks.size() - 1));
      for (size_t i = 0; i < kVectors * lanes; i += kFloatsInLine) PrefetchLine(coming + i);
      const auto weight = hn::Set(d, sums.weights != nullptr ? sums.weights[pick] : 1);
      const float* row = row_of(pick);
      ((totals = hn::MulAdd(hn::LoadU(d, row), weight, totals), row += lanes), ...);
    }
    float* out = sums.out + number * sums.out_stride + column;
    if (sums.past_caches) {
      ((hn::Stream(totals, d, out), out += lanes), ...);
    } else {
      ((hn::StoreU(totals, d, out), out += lanes), ...);
    }
  }
}

void SumSomeRows(const RowSums& given, size_t begin, size_t end) {
  RowSums sums = given;  // A copy, which the compiler need not read again after each store.
  sums.past_caches &= reinterpret_cast<uintptr_t>(sums.out) % kCacheLine == 0 &&
                      sums.width % kFloatsInLine == 0 && sums.out_stride % kFloatsInLine == 0;
  const hn::CappedTag<float, kFloatsInLine> d;
  const size_t lanes = hn::Lanes(d);
  for (size_t number = begin; number < end; ++number) {
    size_t i = 0;
    for (; i + 8 * lanes <= sums.width; i += 8 * lanes) SumColumns<8>(d, sums, number, i);
    for (; i + 4 * lanes <= sums.width; i += 4 * lanes) SumColumns<4>(d, sums, number, i);
    for (; i + 2 * lanes <= sums.width; i += 2 * lanes) SumColumns<2>(d, sums, number, i);
    for (; i + lanes <= sums.width; i += lanes) SumColumns<1>(d, sums, number, i);
    const hn::CappedTag<float, 4> few;
    for (; i + hn::Lanes(few) <= sums.width; i += hn::Lanes(few))
      SumColumns<1>(few, sums, number, i);
    for (; i < sums.width; ++i) SumColumns<1>(hn::CappedTag<float, 1>(), sums, number, i);
  }
  if (sums.past_caches) hwy::FlushStream();
}

}  // namespace gradpool::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradpool::kernels {

HWY_EXPORT(SumSomeRows);

void SumRows(const RowSums& sums, size_t begin, size_t end) {
  HWY_DYNAMIC_DISPATCH(SumSomeRows)(sums, begin, end);
}

}  // namespace gradpool::kernels
#endif
