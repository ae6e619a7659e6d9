#include "model/health/push_size.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <span>

#include "base/status.h"
#include "spec/hyperparameters.h"
#include "spec/optimizer_kinds.h"
#include "tensor/blocks.h"
#include "tensor/kernels.h"

namespace gradpool {
namespace {

constexpr double kRoomForOthers = 1e6;

// Whether the optimizer keeps squares of gradients.
bool KeepsSquares(const Layout::Entry& entry, const ModelSpec& spec) {
  const std::optional<Optimizer>& optimizer = Declared(spec, entry.name);
  return optimizer &&
         std::ranges::any_of(FindOptimizer(optimizer->kind)->slots, &SlotDescription::has_squares);
}

}  // namespace

void PushSize::Measure(const Tensor& values, double weight, const Layout::Entry& entry,
                       const ModelSpec& spec) {
  double largest = 0;
  const double range = VisitWideType(entry.dtype, [&]<typename T>(T) -> double {
    std::array<T, kCacheElements> wide;
    const auto size = static_cast<size_t>(values.size());
    for (size_t at = 0; at < size; at += wide.size()) {
      const std::span<T> piece(wide.data(), std::min(wide.size(), size - at));
      kernels::Load(values.dtype(), values.data() + at * SizeOf(values.dtype()), T{1}, piece);
      squares += kernels::SumOfSquares(std::span<const T>(piece));
      for (const T value : piece) largest = std::max<double>(largest, std::abs(value));
    }
    return std::numeric_limits<T>::max();
  });
  const auto would_overflow = [&](const char* what) {
    const absl::Status status =
        InvalidArgument("its gradient reaches %g at a weight of %g, which would overflow %s",
                        largest, weight, what);
    return std::string(entry.Blame(status).message());
  };
  const double in_sum = largest * std::max(weight, 1.0);
  const double applied = spec.reduction == Reduction::kMean ? largest : in_sum;
  // The norm is summed in double, over up to a million million elements.
  const double most_for_norm = std::sqrt(std::numeric_limits<double>::max()) / kRoomForOthers;
  if (in_sum > range / kRoomForOthers) {
    Add({.overflow = would_overflow("the step's sum")});
  } else if (applied > most_for_norm / kRoomForOthers) {
    Add({.overflow = would_overflow("the gradient's norm")});
  } else if (applied > std::sqrt(range / kRoomForOthers) && KeepsSquares(entry, spec)) {
    Add({.overflow_unless_clipped = would_overflow("the optimizer's state")});
  }
}

void PushSize::Add(const PushSize& part) {
  squares += part.squares;
  if (overflow.empty()) overflow = part.overflow;
  if (overflow_unless_clipped.empty()) overflow_unless_clipped = part.overflow_unless_clipped;
}

absl::Status PushSize::Check(bool is_clipped) const {
  const std::string& why = overflow.empty() && !is_clipped ? overflow_unless_clipped : overflow;
  return why.empty() ? absl::OkStatus() : absl::InvalidArgumentError(why);
}

}  // namespace gradpool
