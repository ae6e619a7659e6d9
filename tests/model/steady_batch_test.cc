// When a model with a target weight has its workers push, on a fake clock.
#include "tests/model/model_fixture.h"

namespace gradpool::test {
namespace {

class SteadyBatch : public ModelFixture {
 protected:
  // Workers whose batches weigh 1 and take so many milliseconds. Returns the share of their
  // combined speed that the job reaches.
  double Run(double target, const std::vector<double>& milliseconds) {
    constexpr double kSeconds = 200;
    Create({.start_quorum = std::ssize(milliseconds), .target_weight = target});
    double speed = 0;
    for (size_t worker = 0; worker < milliseconds.size(); ++worker) {
      model_->Pull(std::to_string(worker), 0, [](const auto&) {});
      Compute(std::to_string(worker), absl::Milliseconds(milliseconds[worker]), 0, 0);
      speed += 1000 / milliseconds[worker];
    }
    clock.Advance(absl::Seconds(kSeconds));
    EXPECT_EQ(model_->Info().stale, 0);
    double trained = 0;
    for (const auto& [step, weight] : weights_) {
      EXPECT_GE(weight, target);
      EXPECT_LE(weight, target + static_cast<double>(milliseconds.size()));
      trained += weight;
    }
    return trained / kSeconds / speed;
  }

 private:
  void Compute(const std::string& worker, absl::Duration batch, int64_t step, double weight) {
    clock.At(clock.Now() + batch, [=, this] {
      if (!Must(model_->Report({worker, {0, step}, weight + 1})).is_enough)
        return Compute(worker, batch, step, weight + 1);
      PushRequest request = Request(worker);
      request.bundle.weight = weight + 1;
      Must(model_->Step(std::move(request), [=, this](const absl::StatusOr<StepReply>& reply) {
        const Version& version = *reply->reading.version;
        weights_[version.step] = version.weight;
        Compute(worker, batch, version.step, 0);
      }));
    });
  }

  std::map<int64_t, double> weights_;  // By step.
};

TEST_F(SteadyBatch, OfEqualWorkersLosesNoTime) { EXPECT_GT(Run(16, {100, 100, 100, 100}), 0.99); }

TEST_F(SteadyBatch, DoesNotWaitForASlowWorkersLastBatch) {
  EXPECT_GT(Run(16, {100, 101, 99, 300}), 0.9);
}

TEST_F(SteadyBatch, OfVeryDifferentWorkersStaysNearItsTarget) {
  EXPECT_GT(Run(200, {10, 37, 100, 411, 900}), 0.85);
}

TEST_F(SteadyBatch, ExpectsNoMoreOfAWorkerWhosePushIsOnItsWay) {
  Create({.target_weight = 6});
  const auto is_enough = [&](const std::string& worker, double weight) {
    return Must(model_->Report({worker, {0, 0}, weight})).is_enough;
  };
  EXPECT_FALSE(is_enough("a", 1));
  EXPECT_FALSE(is_enough("b", 1));
  clock.Advance(absl::Seconds(1));
  EXPECT_FALSE(is_enough("a", 2));
  EXPECT_FALSE(is_enough("b", 2));
  clock.Advance(absl::Seconds(1));
  // Each now takes a second for a batch. The next one of "b" is due, and would make the target.
  EXPECT_TRUE(is_enough("a", 3));
  clock.Advance(absl::Seconds(0.9));
  EXPECT_FALSE(is_enough("b", 2.5));
}

TEST_F(SteadyBatch, IsNotCutShortByBackups) {
  Create({.backups = 1, .grace = absl::ZeroDuration(), .target_weight = 3});
  Join({"a", "b", "c"});
  Push("a");
  Push("b");
  EXPECT_EQ(step(), 0);
  model_->Disconnect("c", 1);
  EXPECT_EQ(step(), 1);
}

TEST_F(SteadyBatch, WithRepeatedPushesCountsOnlyTheirWeight) {
  Create({.repeat_pushes = true, .target_weight = 3});
  for (const int64_t expected : {0, 0, 1, 1, 1, 2}) EXPECT_EQ(Push("a").step, expected);
}

}  // namespace
}  // namespace gradpool::test
