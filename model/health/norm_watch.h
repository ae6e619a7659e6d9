// Tells from the norms of pushes whether a job diverges.
#pragma once

#include <cstdint>

#include "base/members.h"

namespace gradpool {

// How large a model's gradients have been. A step's norm is here the weighted mean of its pushes'.
struct NormLevel {
  // A model diverges once so many steps in a row have had this many times the usual norm.
  static constexpr int64_t kFarSteps = 3;
  static constexpr double kFarFactor = 1000;

  bool is_diverging() const { return far_steps >= kFarSteps; }

  // The highest of the first steps'. After those it rises only slowly, and it never falls.
  double usual = 0;
  int64_t first_steps = 0;  // How many of those there have been.
  int64_t far_steps = 0;
};

// Not thread-safe.
class NormWatch {
 public:
  explicit NormWatch(NormLevel level = {}) : level_(level) {}

  // For a push that counts. A norm of 0 says nothing.
  void Hear(double norm, double weight);
  void EndStep();

  const NormLevel& level() const { return level_; }

  GP_MEMBERS(level, weighted_norms, weights)

 private:
  NormLevel level_;
  // Sums over the step in progress.
  double weighted_norms_ = 0;
  double weights_ = 0;
};

}  // namespace gradpool
