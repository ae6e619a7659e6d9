#include "tensor/row_sums.h"

#include <algorithm>

#include "tensor/prefetch.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensor/row_sums.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace gradpool::kernels::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// sum = weight * row, or if kAdds sum += weight * row
template <bool kAdds>
HWY_INLINE void TakeRow(const float* row, float weight, size_t width, float* sum) {
  size_t i = 0;
  const auto take = [&](auto d) HWY_ATTR {
    for (; i + hn::Lanes(d) <= width; i += hn::Lanes(d)) {
      const auto value = hn::LoadU(d, row + i);
      hn::StoreU(kAdds ? hn::MulAdd(value, hn::Set(d, weight), hn::LoadU(d, sum + i))
                       : hn::Mul(value, hn::Set(d, weight)),
                 d, sum + i);
    }
  };
  take(hn::ScalableTag<float>());
  if (i == width) return;
  take(hn::CappedTag<float, 4>());
  take(hn::CappedTag<float, 1>());
}

void SumSomeRows(const RowSums& given, size_t begin, size_t end) {
  constexpr size_t kPicksAhead = 12, kSumsAhead = 6;
  const RowSums sums = given;  // A copy, which no store can be feared to change.
  const size_t fetched_bytes = std::min(sums.width * sizeof(float), kPrefetchBytes / 4);
  const auto fetch = [&](const float* row) {
    for (size_t at = 0; at < fetched_bytes; at += kCacheLine)
      PrefetchLine(reinterpret_cast<const std::byte*>(row) + at);
  };
  const auto row_of = [&](size_t pick) { return sums.rows + sums.picks[pick] * sums.row_stride; };
  const auto weight_of = [&](size_t pick) { return sums.weights ? sums.weights[pick] : 1; };
  const auto fetch_after = [&](size_t pick) {
    fetch(row_of(std::min(pick + kPicksAhead, sums.picks.size() - 1)));
  };
  for (size_t number = begin; number < end; ++number) {
    float* const sum = sums.out + number * sums.out_stride;
    fetch(sums.out + std::min(number + kSumsAhead, end - 1) * sums.out_stride);
    const size_t first = sums.bounds[number];
    const size_t last = sums.bounds[number + 1];
    if (first == last) {
      std::fill_n(sum, sums.width, 0);
      continue;
    }
    fetch_after(first);
    TakeRow<false>(row_of(first), weight_of(first), sums.width, sum);
    for (size_t pick = first + 1; pick < last; ++pick) {
      fetch_after(pick);
      TakeRow<true>(row_of(pick), weight_of(pick), sums.width, sum);
    }
  }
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
