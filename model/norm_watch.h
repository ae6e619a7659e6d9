// Tells from the norms of pushes which worker is far from the rest, and whether a job diverges.
#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

namespace gradpool {

// How large a model's gradients have been. A step's norm is here the median of its pushes'.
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
  // A push is outlying at this many times the norm of both its step and the steps before.
  static constexpr double kOutlyingFactor = 100;

  struct Outlier {
    std::string worker;
    double norm = 0;
    double typical = 0;
  };

  explicit NormWatch(NormLevel level = {}) : level_(level) {}

  // For a push that counts. A norm of 0 says nothing.
  void Hear(const std::string& worker, double norm);
  // Returns the step's outlying pushes.
  std::vector<Outlier> EndStep();

  const NormLevel& level() const { return level_; }

 private:
  void MoveLevel(double norm);

  NormLevel level_;
  std::vector<Outlier> pushes_;  // All those of the step in progress.
  std::deque<double> recent_;    // The norms of the latest steps.
  double last_of_several_ = 0;   // The norm of the latest step that had more than one push.
};

}  // namespace gradpool
