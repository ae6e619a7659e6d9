#include "model/optimizers/update.h"

#include <cmath>
#include <limits>

#include "tensor/prefetch.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "model/optimizers/update.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace gradpool::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// Each formula below takes a vector of gradients `g`, and updates the weights `w` and the slots.

template <typename T>
struct SgdFormula {
  static constexpr size_t kSlots = 1;
  T lr, momentum, undamped;
  bool nesterov;

  template <class D, class V>
  HWY_INLINE void operator()(D d, V g, V& w, V& buffer, V& /*unused*/, V& /*unused*/) const {
    buffer = hn::MulAdd(hn::Set(d, undamped), g, hn::Mul(hn::Set(d, momentum), buffer));
    const V direction = nesterov ? hn::MulAdd(hn::Set(d, momentum), buffer, g) : buffer;
    w = hn::NegMulAdd(hn::Set(d, lr), direction, w);
  }
};

// w -= rate * g
template <typename T>
struct DescentFormula {
  static constexpr size_t kSlots = 0;
  T rate;

  template <class D, class V>
  HWY_INLINE void operator()(D d, V g, V& w, V& /*unused*/, V& /*unused*/, V& /*unused*/) const {
    w = hn::NegMulAdd(hn::Set(d, rate), g, w);
  }
};

// An exponential moving average.
template <typename T>
struct Average {
  explicit Average(double decay) : keep(decay), take(1 - decay) {}

  template <class D, class V>
  HWY_INLINE V Of(D d, V average, V value) const {
    return hn::MulAdd(hn::Set(d, take), value, hn::Mul(hn::Set(d, keep), average));
  }
  template <class D, class V>
  HWY_INLINE V OfSquare(D d, V average, V value) const {
    return hn::MulAdd(hn::Mul(hn::Set(d, take), value), value, hn::Mul(hn::Set(d, keep), average));
  }

  T keep, take;
};

template <class D, class V>
HWY_INLINE V OverRoot(D d, V numerator, V square, hn::TFromD<D> eps) {
  return hn::Div(numerator, hn::Add(hn::Sqrt(square), hn::Set(d, eps)));
}

template <typename T>
struct AdamFormula {
  static constexpr size_t kSlots = 2;
  T lr, eps, weight_factor;
  Average<T> first, second;

  template <class D, class V>
  HWY_INLINE void operator()(D d, V g, V& w, V& m, V& v, V& /*unused*/) const {
    m = first.Of(d, m, g);
    v = second.OfSquare(d, v, g);
    w = hn::NegMulAdd(hn::Set(d, lr), OverRoot(d, m, v, eps),
                      hn::Mul(w, hn::Set(d, weight_factor)));
  }
};

template <typename T>
struct AdagradFormula {
  static constexpr size_t kSlots = 1;
  T lr, eps;

  template <class D, class V>
  HWY_INLINE void operator()(D d, V g, V& w, V& sum, V& /*unused*/, V& /*unused*/) const {
    sum = hn::MulAdd(g, g, sum);
    w = hn::NegMulAdd(hn::Set(d, lr), OverRoot(d, g, sum, eps), w);
  }
};

// Without momentum or centring, which are what needs the other slots.
template <typename T>
struct PlainRmsPropFormula {
  static constexpr size_t kSlots = 1;
  T lr, eps;
  Average<T> average;

  template <class D, class V>
  HWY_INLINE void operator()(D d, V g, V& w, V& square, V& /*unused*/, V& /*unused*/) const {
    square = average.OfSquare(d, square, g);
    w = hn::NegMulAdd(hn::Set(d, lr), OverRoot(d, g, square, eps), w);
  }
};

template <typename T>
struct RmsPropFormula {
  static constexpr size_t kSlots = 3;
  T lr, eps, momentum;
  Average<T> average;
  bool centered;

  template <class D, class V>
  HWY_INLINE void operator()(D d, V g, V& w, V& square, V& mean, V& buffer) const {
    square = average.OfSquare(d, square, g);
    V variance = square;
    if (centered) {
      mean = average.Of(d, mean, g);
      // Rounding can take the difference below 0.
      variance = hn::Max(hn::NegMulAdd(mean, mean, square), hn::Zero(d));
    }
    buffer = hn::MulAdd(hn::Set(d, momentum), buffer, OverRoot(d, g, variance, eps));
    w = hn::NegMulAdd(hn::Set(d, lr), buffer, w);
  }
};

// The usual power is a root, and has a loop of its own with no call in it.
template <typename T, bool kRoot>
struct FtrlFormula {
  static constexpr size_t kSlots = 2;
  T inverse_lr, power, l1, twice_l2, twice_shrinkage;

  template <class D, class V>
  HWY_INLINE V Power(D d, V base) const {
    if (kRoot) return hn::Sqrt(base);
    HWY_ALIGN T lanes[hn::MaxLanes(D())];
    hn::Store(base, d, lanes);
    for (size_t i = 0; i < hn::Lanes(d); ++i) lanes[i] = std::pow(lanes[i], power);
    return hn::Load(d, lanes);
  }

  template <class D, class V>
  HWY_INLINE void operator()(D d, V g, V& w, V& n, V& z, V& /*unused*/) const {
    const V old_root = Power(d, n);
    n = hn::MulAdd(g, g, n);
    const V root = Power(d, n);
    const V sigma = hn::Mul(hn::Sub(root, old_root), hn::Set(d, inverse_lr));
    z = hn::Add(z, hn::NegMulAdd(sigma, w, hn::MulAdd(hn::Set(d, twice_shrinkage), w, g)));
    const V clamped = hn::Min(hn::Max(z, hn::Set(d, -l1)), hn::Set(d, l1));
    w = hn::Div(hn::Sub(clamped, z),
                hn::MulAdd(root, hn::Set(d, inverse_lr), hn::Set(d, twice_l2)));
  }
};

// What all formulas share: loads, clipping, weight decay, the guard against overflow, and stores.
template <typename T>
struct Sweep {
  Sweep(const RuleAtStep& at, DType dtype)
      : gradient_factor(at.gradient_factor),
        weight_decay(at.rule->kind == Optimizer::Kind::kAdamW ? 0 : at.rule->weight_decay) {
    if (dtype == DType::kFloat16) largest_weight = 65504;
    if (dtype == DType::kBFloat16) largest_weight = 0x1.FEp127;
  }

  HWY_INLINE void MoveTo(const Elements& run) {
    gradient = reinterpret_cast<const T*>(run.gradient);
    old_weights = reinterpret_cast<const T*>(run.old_weights);
    weights = reinterpret_cast<T*>(run.weights);
    for (size_t i = 0; i < kMaxSlots; ++i) slots[i] = reinterpret_cast<T*>(run.slots[i]);
    count = run.count;
    ahead = run.ahead;
  }

  template <class D>
  HWY_INLINE auto Gradient(D d, size_t i) const {
    const auto clipped = hn::Mul(hn::LoadU(d, gradient + i), hn::Set(d, gradient_factor));
    return hn::MulAdd(hn::Set(d, weight_decay), hn::LoadU(d, old_weights + i), clipped);
  }

  template <size_t kSlot, size_t kSlots, class D>
  HWY_INLINE auto LoadSlot(D d, size_t i) const {
    return kSlot < kSlots && slots[kSlot] != nullptr ? hn::LoadU(d, slots[kSlot] + i) : hn::Zero(d);
  }

  template <size_t kSlot, size_t kSlots, class D, class V>
  HWY_INLINE void StoreSlot(D d, size_t i, V value) const {
    if (kSlot < kSlots && slots[kSlot] != nullptr) hn::StoreU(value, d, slots[kSlot] + i);
  }

  template <size_t kSlots>
  HWY_INLINE void Prefetch(size_t i) const {
    PrefetchLine(reinterpret_cast<const std::byte*>(old_weights + i) + ahead);
    for (size_t slot = 0; slot < kSlots; ++slot) {
      if (slots[slot] == nullptr) continue;
      PrefetchLine(reinterpret_cast<const std::byte*>(slots[slot] + i) + ahead);
    }
  }

  // Sets `w` and the slots to their new values, and returns where all of them are finite.
  template <class D, class Formula, class V>
  HWY_INLINE auto Compute(D d, size_t i, const Formula& formula, V& w, V& a, V& b, V& c) const {
    constexpr size_t kSlots = Formula::kSlots;
    w = hn::LoadU(d, old_weights + i);
    a = LoadSlot<0, kSlots>(d, i);
    b = LoadSlot<1, kSlots>(d, i);
    c = LoadSlot<2, kSlots>(d, i);
    formula(d, Gradient(d, i), w, a, b, c);
    V limit = hn::Set(d, largest_weight);
    const auto settle = [&](V& slot) HWY_ATTR {
      // Zero times a slot adds nothing, unless the slot is not finite.
      limit = hn::MulAdd(slot, hn::Zero(d), limit);
      const auto tiny = hn::Lt(hn::Abs(slot), hn::Set(d, std::numeric_limits<T>::min()));
      slot = hn::IfThenZeroElse(tiny, slot);
    };
    if constexpr (kSlots > 0) settle(a);
    if constexpr (kSlots > 1) settle(b);
    if constexpr (kSlots > 2) settle(c);
    return hn::Le(hn::Abs(w), limit);
  }

  template <size_t kSlots, class D, class V>
  HWY_INLINE void Store(D d, size_t i, V w, V a, V b, V c) const {
    hn::StoreU(w, d, weights + i);
    StoreSlot<0, kSlots>(d, i, a);
    StoreSlot<1, kSlots>(d, i, b);
    StoreSlot<2, kSlots>(d, i, c);
  }

  // Takes two vectors at a time, so that their roots and divisions overlap. Stops short of any that
  // would not be finite, and returns how far it came.
  template <class Formula>
  HWY_INLINE size_t RunWhileFinite(const Formula& formula) const {
    const hn::ScalableTag<T> d;
    const size_t lanes = hn::Lanes(d);
    size_t i = 0;
    for (; i + 2 * lanes <= count; i += 2 * lanes) {
      for (size_t at = 0; at < 2 * lanes; at += kCacheLine / sizeof(T)) {
        Prefetch<Formula::kSlots>(i + at);
      }
      hn::Vec<decltype(d)> w0, a0, b0, c0, w1, a1, b1, c1;
      const auto finite0 = Compute(d, i, formula, w0, a0, b0, c0);
      const auto finite1 = Compute(d, i + lanes, formula, w1, a1, b1, c1);
      if (HWY_UNLIKELY(!hn::AllTrue(d, hn::And(finite0, finite1)))) break;
      Store<Formula::kSlots>(d, i, w0, a0, b0, c0);
      Store<Formula::kSlots>(d, i + lanes, w1, a1, b1, c1);
    }
    return i;
  }

  template <class D, class Formula>
  HWY_INLINE size_t RunGuarded(D d, size_t i, const Formula& formula) const {
    constexpr size_t kSlots = Formula::kSlots;
    for (; i + hn::Lanes(d) <= count; i += hn::Lanes(d)) {
      hn::Vec<D> w, a, b, c;
      const auto finite = Compute(d, i, formula, w, a, b, c);
      Store<kSlots>(d, i, hn::IfThenElse(finite, w, hn::LoadU(d, old_weights + i)),
                    hn::IfThenElse(finite, a, LoadSlot<0, kSlots>(d, i)),
                    hn::IfThenElse(finite, b, LoadSlot<1, kSlots>(d, i)),
                    hn::IfThenElse(finite, c, LoadSlot<2, kSlots>(d, i)));
    }
    return i;
  }

  // Rows of a table are often shorter than the widest vector.
  template <class Formula>
  HWY_INLINE void Run(const Formula& formula) const {
    size_t i = RunWhileFinite(formula);
    Prefetch<Formula::kSlots>(count - 1);
    if (i == count) return;
    Prefetch<Formula::kSlots>(i);
    i = RunGuarded(hn::CappedTag<T, 16 / sizeof(T)>(), i, formula);
    RunGuarded(hn::CappedTag<T, 1>(), i, formula);
  }

  HWY_INLINE T MeanSquaredGradient() const {
    const hn::CappedTag<T, 16 / sizeof(T)> d;
    auto squares = hn::Zero(d);
    size_t i = 0;
    for (; i + hn::Lanes(d) <= count; i += hn::Lanes(d)) {
      squares = hn::MulAdd(Gradient(d, i), Gradient(d, i), squares);
    }
    T sum = hn::GetLane(hn::SumOfLanes(d, squares));
    for (; i < count; ++i) {
      const T g = hn::GetLane(Gradient(hn::CappedTag<T, 1>(), i));
      sum += g * g;
    }
    return sum / static_cast<T>(count);
  }

  const T* gradient = nullptr;
  const T* old_weights = nullptr;
  T* weights = nullptr;
  T* slots[kMaxSlots] = {};
  size_t count = 0;
  std::ptrdiff_t ahead = 0;
  T gradient_factor, weight_decay;
  T largest_weight = std::numeric_limits<T>::max();
};

template <typename T, class Formula>
HWY_NOINLINE void SweepAll(const RuleAtStep& at, std::span<const Elements> runs,
                           const Formula formula) {
  Sweep<T> sweep(at, runs.front().dtype);
  for (const Elements& run : runs) {
    sweep.MoveTo(run);
    sweep.Run(formula);
  }
}

template <typename T>
HWY_NOINLINE void SweepRowwise(const RuleAtStep& at, std::span<const Elements> rows) {
  Sweep<T> sweep(at, rows.front().dtype);
  for (const Elements& row : rows) {
    sweep.MoveTo(row);
    PrefetchLine(row.slots[0] + row.ahead);
    const T sum = *sweep.slots[0] + sweep.MeanSquaredGradient();
    if (std::isfinite(sum)) *sweep.slots[0] = sum;
    sweep.Run(DescentFormula<T>{static_cast<T>(at.lr) / (std::sqrt(sum) + static_cast<T>(at.eps))});
  }
}

template <typename T>
HWY_INLINE void UpdateAs(const RuleAtStep& at, std::span<const Elements> runs) {
  using enum Optimizer::Kind;
  const Rule& rule = *at.rule;
  const T lr = at.lr;
  const T eps = at.eps;
  const T momentum = rule.momentum;

  if (rule.rowwise) return SweepRowwise<T>(at, runs);
  switch (rule.kind) {
    case kSgd: {
      if (rule.momentum == 0) return SweepAll<T>(at, runs, DescentFormula<T>{lr});
      const T undamped = runs.front().starts_momentum ? 1 : 1 - rule.dampening;
      return SweepAll<T>(at, runs, SgdFormula<T>{lr, momentum, undamped, rule.nesterov});
    }
    case kAdam:
    case kAdamW:
    case kSparseAdam:
      return SweepAll<T>(at, runs,
                         AdamFormula<T>{lr, eps, static_cast<T>(at.weight_factor),
                                        Average<T>(rule.beta1), Average<T>(rule.beta2)});
    case kAdagrad:
      return SweepAll<T>(at, runs, AdagradFormula<T>{lr, eps});
    case kRmsProp: {
      const bool centered = runs.front().slots[1] != nullptr;
      if (!centered && rule.momentum == 0) {
        return SweepAll<T>(at, runs, PlainRmsPropFormula<T>{lr, eps, Average<T>(rule.alpha)});
      }
      return SweepAll<T>(at, runs,
                         RmsPropFormula<T>{lr, eps, momentum, Average<T>(rule.alpha), centered});
    }
    case kFtrl: {
      const T power = -rule.lr_power;
      const T l1 = rule.l1;
      const T twice_l2 = 2 * rule.l2;
      const T twice_shrinkage = 2 * rule.l2_shrinkage;
      if (power == T{0.5}) {
        return SweepAll<T>(at, runs,
                           FtrlFormula<T, true>{1 / lr, power, l1, twice_l2, twice_shrinkage});
      }
      return SweepAll<T>(at, runs,
                         FtrlFormula<T, false>{1 / lr, power, l1, twice_l2, twice_shrinkage});
    }
  }
}

void UpdateAny(const RuleAtStep& rule, std::span<const Elements> runs) {
  if (runs.front().dtype == DType::kFloat64) return UpdateAs<double>(rule, runs);
  UpdateAs<float>(rule, runs);
}

}  // namespace gradpool::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradpool {

HWY_EXPORT(UpdateAny);

void UpdateElements(const RuleAtStep& rule, std::span<const Elements> runs) {
  HWY_DYNAMIC_DISPATCH(UpdateAny)(rule, runs);
}

}  // namespace gradpool
#endif
