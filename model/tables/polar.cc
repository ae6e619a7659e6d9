#include "model/tables/polar.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "model/tables/polar.cc"
#include "hwy/foreach_target.h"
// The rest must follow foreach_target.h.
#include "hwy/contrib/math/math-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace gradpool::HWY_NAMESPACE {

void PolarStretches(std::span<const double> squares, std::span<double> out) {
  size_t i = 0;
#if HWY_HAVE_FLOAT64
  namespace hn = hwy::HWY_NAMESPACE;
  const hn::ScalableTag<double> d;
  for (; i + hn::Lanes(d) <= squares.size(); i += hn::Lanes(d)) {
    const auto square = hn::LoadU(d, &squares[i]);
    hn::StoreU(hn::Sqrt(hn::Div(hn::Mul(hn::Set(d, -2), hn::Log(d, square)), square)), d, &out[i]);
  }
#endif
  for (; i < squares.size(); ++i) out[i] = PolarStretch(squares[i]);
}

}  // namespace gradpool::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradpool {

HWY_EXPORT(PolarStretches);

void EstimatePolarStretches(std::span<const double> squares, std::span<double> out) {
  HWY_DYNAMIC_DISPATCH(PolarStretches)(squares, out);
}

}  // namespace gradpool
#endif
