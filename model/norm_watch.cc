#include "model/norm_watch.h"

#include <algorithm>
#include <utility>

#include "model/peer_watch.h"

namespace gradpool {
namespace {

constexpr int64_t kFirstSteps = 10;
constexpr double kFastestRise = 1.01;  // A step.

}  // namespace

void NormWatch::Hear(double norm) {
  if (norm > 0) norms_.push_back(norm);
}

void NormWatch::EndStep() {
  if (norms_.empty()) return;
  const double norm = LowerMedian(std::exchange(norms_, {}));
  if (level_.first_steps < kFirstSteps) {
    ++level_.first_steps;
    level_.usual = std::max(level_.usual, norm);
  } else if (norm > NormLevel::kFarFactor * level_.usual) {
    if (!level_.is_diverging()) ++level_.far_steps;
  } else {
    level_.far_steps = 0;
    level_.usual = std::max(level_.usual, std::min(norm, kFastestRise * level_.usual));
  }
}

}  // namespace gradpool
