// The loop that runs an optimizer's formula over weights. update.cc includes it once for each
// instruction set, so it has no guard.
#include <limits>

#include "hwy/highway.h"
#include "model/optimizers/update.h"
#include "tensor/prefetch.h"

HWY_BEFORE_NAMESPACE();
namespace gradpool::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// What all formulas share: loads, clipping, weight decay, the guard against overflow, and stores.
template <typename T>
struct Sweep {
  Sweep(const RuleAtStep& at, DType dtype)
      : gradient_factor(at.rule->maximize ? -at.gradient_factor : at.gradient_factor),
        weight_decay(at.weight_decay) {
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
    const size_t lanes = hn::Lanes(d);
    const auto add = [&](size_t at, auto squares)
                         HWY_ATTR { return hn::MulAdd(Gradient(d, at), Gradient(d, at), squares); };
    // Several sums, so that each addition need not wait for the last.
    auto a = hn::Zero(d), b = a, c = a, e = a;
    size_t i = 0;
    for (; i + 4 * lanes <= count; i += 4 * lanes) {
      a = add(i, a);
      b = add(i + lanes, b);
      c = add(i + 2 * lanes, c);
      e = add(i + 3 * lanes, e);
    }
    for (; i + lanes <= count; i += lanes) a = add(i, a);
    T sum = hn::GetLane(hn::SumOfLanes(d, hn::Add(hn::Add(a, b), hn::Add(c, e))));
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

}  // namespace gradpool::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
