// Backups must spare a job its stragglers without starving those who are only a little slow. Each
// test runs four workers on the fake clock, the last of them the odd one out.
#include <array>
#include <random>

#include "tests/model/model_fixture.h"

namespace gradpool::test {
namespace {

using absl::Milliseconds;

constexpr int kTeamSize = 4;
constexpr int kRunLength = 300;  // In usual step times.
constexpr double kJitter = 0.05;
constexpr std::array kStepTimes = {Milliseconds(5), Milliseconds(20), Milliseconds(300),
                                   absl::Seconds(10)};

class Backups : public ModelFixture {
 protected:
  struct Outcome {
    double accepted_share;  // Of the odd worker's pushes.
    int64_t steps;
  };

  // The odd worker needs `odd_factor()` times as long as usual for each gradient.
  Outcome Train(Settings settings, absl::Duration usual,
                const std::function<double()>& odd_factor) {
    settings.lease = absl::Hours(1);
    Create(settings);
    next_duration_ = [&](int worker) {
      const double jitter = 1 + kJitter * (2 * Uniform() - 1);
      return usual * jitter * (worker == kTeamSize - 1 ? odd_factor() : 1);
    };
    // They start at different times, as processes do.
    for (int worker = 0; worker < kTeamSize; ++worker) {
      clock.Advance(usual * Uniform());
      model_->Pull(std::to_string(worker), 0,
                   [=, this](const auto& reading) { Compute(worker, reading->version->step); });
    }
    clock.Advance(usual * kRunLength);

    const ModelInfo info = model_->Info();
    for (const Clock::TimerId timer : timers_) clock.Cancel(timer);
    const WorkerInfo& odd = info.workers.back();
    const Outcome outcome = {static_cast<double>(odd.accepted) / (odd.accepted + odd.stale),
                             info.step};
    std::cout << usual << " steps: " << outcome.steps << " taken, and "
              << 100 * outcome.accepted_share << "% of the odd worker's gradients accepted\n";
    return outcome;
  }

  double Uniform() { return static_cast<double>(random_()) / std::mt19937::max(); }

 private:
  void Compute(int worker, int64_t local_step) {
    timers_[worker] = clock.At(clock.Now() + next_duration_(worker), [=, this] {
      PushRequest request = Request(std::to_string(worker));
      request.stamp.local_step = local_step;
      Must(model_->Step(std::move(request), [=, this](const auto& reply) {
        Compute(worker, reply->reading.version->step);
      }));
    });
  }

  std::mt19937 random_{1};
  std::function<absl::Duration(int)> next_duration_;
  std::array<Clock::TimerId, kTeamSize> timers_ = {};
};

TEST_F(Backups, DoNotStarveAWorkerThatIsUpToAQuarterSlower) {
  for (const absl::Duration usual : kStepTimes) {
    for (const double factor : {1.1, 1.25}) {
      const Outcome outcome = Train({.backups = 1}, usual, [=] { return factor; });
      EXPECT_GE(outcome.accepted_share, 0.8) << usual << " times " << factor;
      EXPECT_GE(outcome.steps, 0.95 * kRunLength / factor) << usual << " times " << factor;
    }
  }
}

TEST_F(Backups, WithNoGraceTheyDoStarveIt) {
  const Settings settings = {.backups = 1, .grace = absl::ZeroDuration()};
  EXPECT_LT(Train(settings, Milliseconds(100), [] { return 1.15; }).accepted_share, 0.05);
}

TEST_F(Backups, SpareTheJobAWorkerThatIsFiveTimesSlower) {
  for (const absl::Duration usual : kStepTimes) {
    EXPECT_GE(Train({.backups = 1}, usual, [] { return 5; }).steps, 0.95 * kRunLength) << usual;
  }
  EXPECT_LT(Train({}, Milliseconds(100), [] { return 5; }).steps, 0.25 * kRunLength);
}

TEST_F(Backups, SpareTheJobAWorkerThatOftenStalls) {
  const auto stalls = [this] { return Uniform() < 0.25 ? 21 : 1; };  // By 200 ms.
  EXPECT_GE(Train({.backups = 1}, Milliseconds(10), stalls).steps, 0.9 * kRunLength);
  EXPECT_LT(Train({}, Milliseconds(10), stalls).steps, 0.3 * kRunLength);
}

TEST_F(Backups, TakeBackAWorkerThatHasRecovered) {
  int gradients = 0;
  const auto recovers = [&] { return ++gradients <= 5 ? 5 : 1.2; };
  EXPECT_GE(Train({.backups = 1}, Milliseconds(100), recovers).accepted_share, 0.9);
}

}  // namespace
}  // namespace gradpool::test
