#include "model/norm_watch.h"

#include <algorithm>
#include <utility>

namespace gradpool {
namespace {

constexpr size_t kRecentSteps = 15;
constexpr int64_t kFirstSteps = 10;
constexpr double kFastestRise = 1.01;  // A step.

// Of two, the lower, so that one bad worker cannot hide behind itself.
double Median(std::vector<double> values) {
  const auto middle = values.begin() + (std::ssize(values) - 1) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

}  // namespace

void NormWatch::Hear(const std::string& worker, double norm) {
  if (norm > 0) pushes_.push_back({worker, norm});
}

std::vector<NormWatch::Outlier> NormWatch::EndStep() {
  if (pushes_.empty()) return {};
  std::vector<double> norms(pushes_.size());
  std::ranges::transform(pushes_, norms.begin(), &Outlier::norm);
  const double norm = Median(std::move(norms));
  const double before = recent_.empty() ? norm : Median({recent_.begin(), recent_.end()});
  if (pushes_.size() > 1) last_of_several_ = norm;
  const double typical = std::max(before, last_of_several_);

  std::vector<Outlier> outliers;
  for (Outlier& push : pushes_) {
    if (push.norm <= kOutlyingFactor * typical) continue;
    outliers.push_back({std::move(push.worker), push.norm, typical});
  }
  pushes_.clear();
  recent_.push_back(norm);
  if (recent_.size() > kRecentSteps) recent_.pop_front();
  MoveLevel(norm);
  return outliers;
}

void NormWatch::MoveLevel(double norm) {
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
