#include "model/optimizers/update.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "spec/hyperparameters.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "model/optimizers/update.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "model/optimizers/sweep.h"

HWY_BEFORE_NAMESPACE();
namespace gradpool::HWY_NAMESPACE {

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

template <typename T, bool kAmsgrad = false>
struct AdamFormula {
  explicit AdamFormula(const RuleAtStep& at)
      : lr(at.lr),
        eps(at.eps),
        weight_factor(at.weight_factor),
        first(at.rule->beta1),
        second(at.rule->beta2) {}

  static constexpr size_t kSlots = kAmsgrad ? 3 : 2;
  T lr, eps, weight_factor;
  Average<T> first, second;

  template <class D, class V>
  HWY_INLINE void operator()(D d, V g, V& w, V& m, V& v, V& most) const {
    m = first.Of(d, m, g);
    v = second.OfSquare(d, v, g);
    if constexpr (kAmsgrad) most = hn::Max(most, v);
    w = hn::NegMulAdd(hn::Set(d, lr), OverRoot(d, m, kAmsgrad ? most : v, eps),
                      hn::Mul(w, hn::Set(d, weight_factor)));
  }
};

// RAdam's first updates, while too few gradients have come to tell their variance.
template <typename T>
struct UnadaptedFormula : AdamFormula<T> {
  template <class D, class V>
  HWY_INLINE void operator()(D d, V g, V& w, V& m, V& v, V& /*unused*/) const {
    m = this->first.Of(d, m, g);
    v = this->second.OfSquare(d, v, g);
    w = hn::NegMulAdd(hn::Set(d, this->lr), m, hn::Mul(w, hn::Set(d, this->weight_factor)));
  }
};

template <typename T>
struct NAdamFormula : AdamFormula<T> {
  T gradient_lr;

  template <class D, class V>
  HWY_INLINE void operator()(D d, V g, V& w, V& m, V& v, V& /*unused*/) const {
    m = this->first.Of(d, m, g);
    v = this->second.OfSquare(d, v, g);
    const V ahead = hn::MulAdd(hn::Set(d, gradient_lr), g, hn::Mul(hn::Set(d, this->lr), m));
    w = hn::MulSub(w, hn::Set(d, this->weight_factor), OverRoot(d, ahead, v, this->eps));
  }
};

template <typename T>
struct LionFormula {
  static constexpr size_t kSlots = 1;
  T lr, weight_factor;
  Average<T> for_update, kept;

  template <class D, class V>
  HWY_INLINE void operator()(D d, V g, V& w, V& m, V& /*unused*/, V& /*unused*/) const {
    const V direction = for_update.Of(d, m, g);
    const V move = hn::IfThenZeroElse(hn::Eq(direction, hn::Zero(d)),
                                      hn::CopySignToAbs(hn::Set(d, lr), direction));
    w = hn::MulSub(w, hn::Set(d, weight_factor), move);
    m = kept.Of(d, m, g);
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

template <typename T>
HWY_NOINLINE void SweepRowwise(const RuleAtStep& at, std::span<const Elements> rows) {
  Sweep<T> sweep(at, rows.front().dtype);
  const T lr = at.lr, eps = at.eps;
  // The rates of several rows come first, so that their roots and divisions overlap.
  std::array<T, 8> sums, rates;
  for (; !rows.empty(); rows = rows.subspan(std::min(rates.size(), rows.size()))) {
    const size_t count = std::min(rates.size(), rows.size());
    for (size_t i = 0; i < count; ++i) {
      sweep.MoveTo(rows[i]);
      PrefetchLine(rows[i].slots[0] + rows[i].ahead);
      sums[i] = *sweep.slots[0] + sweep.MeanSquaredGradient();
    }
    for (size_t i = 0; i < count; ++i) {
      if (std::isfinite(sums[i])) *reinterpret_cast<T*>(rows[i].slots[0]) = sums[i];
      rates[i] = lr / (std::sqrt(sums[i]) + eps);
    }
    for (size_t i = 0; i < count; ++i) {
      sweep.MoveTo(rows[i]);
      sweep.Run(DescentFormula<T>{rates[i]});
    }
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
  switch (rule.description->kind) {
    case kSgd: {
      if (rule.momentum == 0) return SweepAll<T>(at, runs, DescentFormula<T>{lr});
      const T undamped = runs.front().starts_momentum ? 1 : 1 - rule.dampening;
      return SweepAll<T>(at, runs, SgdFormula<T>{lr, momentum, undamped, rule.nesterov});
    }
    case kAdam:
    case kAdamW:
    case kSparseAdam:
      if (rule.amsgrad) return SweepAll<T>(at, runs, AdamFormula<T, true>(at));
      return SweepAll<T>(at, runs, AdamFormula<T>(at));
    case kRAdam:
      if (at.is_adaptive) return SweepAll<T>(at, runs, AdamFormula<T>(at));
      return SweepAll<T>(at, runs, UnadaptedFormula<T>{AdamFormula<T>(at)});
    case kNAdam:
      return SweepAll<T>(at, runs,
                         NAdamFormula<T>{AdamFormula<T>(at), static_cast<T>(at.gradient_lr)});
    case kLion:
      return SweepAll<T>(at, runs,
                         LionFormula<T>{lr, static_cast<T>(at.weight_factor),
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

RuleAtStep PrepareUpdate(const Rule& rule, int64_t global_step, const Tally& before) {
  using enum Optimizer::Kind;
  RuleAtStep at = {&rule, global_step, before, rule.lr, rule.eps, rule.weight_decay};
  at.lr *= ScheduleFactor(rule.schedule, global_step);
  const auto t = static_cast<double>(++at.tally.updates);
  const auto decouple_decay = [&] {
    at.weight_factor = 1 - at.lr * std::exchange(at.weight_decay, 0);
  };
  // m / (sqrt(v) / c + eps) is c * m / (sqrt(v) + c * eps), for the correction c of v's bias.
  const auto correction = [&] { return std::sqrt(1 - std::pow(rule.beta2, t)); };
  if (rule.decoupled_weight_decay) decouple_decay();
  switch (rule.description->kind) {
    case kAdamW:
      decouple_decay();
      [[fallthrough]];
    case kAdam:
      at.eps *= correction();
      [[fallthrough]];
    case kSparseAdam:
      at.lr *= correction() / (1 - std::pow(rule.beta1, t));
      break;
    case kRAdam: {
      at.lr /= 1 - std::pow(rule.beta1, t);
      // How many gradients the average of squares in effect rests on: in the end, and now.
      const double most = 2 / (1 - rule.beta2) - 1;
      const double now = most - 2 * t * std::pow(rule.beta2, t) / (1 - std::pow(rule.beta2, t));
      at.is_adaptive = now > 5;
      if (!at.is_adaptive) break;
      at.lr *=
          correction() * std::sqrt((now - 4) * (now - 2) * most / ((most - 4) * (most - 2) * now));
      break;
    }
    case kNAdam: {
      const auto mu = [&](double update) {
        return rule.beta1 * (1 - std::pow(0.96, update * rule.momentum_decay) / 2);
      };
      const double product = at.tally.mu_product *= mu(t);
      at.eps *= correction();
      at.gradient_lr = at.lr * correction() * (1 - mu(t)) / (1 - product);
      at.lr *= correction() * mu(t + 1) / (1 - product * mu(t + 1));
      break;
    }
    case kLion:
      decouple_decay();
      break;
    case kAdagrad:
      at.lr /= 1 + (t - 1) * rule.lr_decay;
      break;
    default:
      break;
  }
  return at;
}

void UpdateElements(const RuleAtStep& rule, std::span<const Elements> runs) {
  HWY_DYNAMIC_DISPATCH(UpdateAny)(rule, runs);
}

}  // namespace gradpool
#endif
