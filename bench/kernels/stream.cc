// The reference for memory bandwidth, in the manner of the STREAM benchmark.
#include "bench/kernels/kernels.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bench/kernels/stream.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace gradpool::bench::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

float AddAndStore(Mix mix, std::span<float* const> arrays, size_t begin, size_t end) {
  const hn::ScalableTag<float> d;
  const size_t lanes = hn::Lanes(d);
  const auto loaded = arrays.first(mix.reads + mix.updates);
  const auto stored = arrays.subspan(mix.reads, mix.updates + mix.writes);
  auto seen = hn::Zero(d);
  for (size_t i = begin; i < end; i += 4 * lanes) {
    auto sum0 = hn::Zero(d), sum1 = sum0, sum2 = sum0, sum3 = sum0;
    for (const float* in : loaded) {
      sum0 = hn::Add(sum0, hn::LoadU(d, in + i));
      sum1 = hn::Add(sum1, hn::LoadU(d, in + i + lanes));
      sum2 = hn::Add(sum2, hn::LoadU(d, in + i + 2 * lanes));
      sum3 = hn::Add(sum3, hn::LoadU(d, in + i + 3 * lanes));
    }
    for (float* out : stored) {
      hn::StoreU(sum0, d, out + i);
      hn::StoreU(sum1, d, out + i + lanes);
      hn::StoreU(sum2, d, out + i + 2 * lanes);
      hn::StoreU(sum3, d, out + i + 3 * lanes);
    }
    seen = hn::Or(seen, hn::Or(hn::Or(sum0, sum1), hn::Or(sum2, sum3)));
  }
  return hn::GetLane(hn::SumOfLanes(d, seen));
}

const char* Name() { return hwy::TargetName(HWY_TARGET); }

}  // namespace gradpool::bench::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradpool::bench {

HWY_EXPORT(AddAndStore);
HWY_EXPORT(Name);

void Stream(Mix mix, std::span<float* const> arrays, size_t begin, size_t end) {
  // Or a loop that only reads could be dropped.
  [[maybe_unused]] const volatile float seen =
      HWY_DYNAMIC_DISPATCH(AddAndStore)(mix, arrays, begin, end);
}

const char* InstructionSet() { return HWY_DYNAMIC_DISPATCH(Name)(); }

}  // namespace gradpool::bench
#endif
