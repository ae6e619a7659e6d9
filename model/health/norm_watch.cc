#include "model/health/norm_watch.h"

#include <algorithm>
#include <utility>

namespace gradpool {
namespace {

constexpr int64_t kFirstSteps = 10;
constexpr double kFastestRise = 1.01;  // A step.

}  // namespace

void NormWatch::Hear(double norm, double weight) {
  if (norm == 0) return;
  weighted_norms_ += weight * norm;
  weights_ += weight;
}

void NormWatch::EndStep() {
  if (weights_ == 0) return;
  const double norm = std::exchange(weighted_norms_, 0) / std::exchange(weights_, 0);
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
