#include "model/workers/roster.h"

#include <gtest/gtest.h>

namespace gradpool::test {
namespace {

absl::Time At(double seconds) { return absl::UnixEpoch() + absl::Seconds(seconds); }

TEST(LatenessTest, IsTheMeanTimeAfterEachStepsFirstGradient) {
  Roster roster;
  roster.Pushed("first", 0, true, At(10));
  EXPECT_EQ(roster.Pushed("late", 0, true, At(12)).lateness, absl::Seconds(2));
  EXPECT_EQ(roster.Pushed("first", 1, true, At(20)).lateness, absl::ZeroDuration());
  EXPECT_EQ(roster.Pushed("late", 1, true, At(24)).lateness, absl::Seconds(3));
}

TEST(LatenessTest, OfAStalePushCountsFromItsOwnStep) {
  for (const int steps : {3, 1000}) {
    Roster roster;
    roster.Hear("slow", At(0));
    roster.Told("slow", 0, At(0));
    for (int step = 0; step < steps; ++step) roster.Pushed("fast", step, true, At(step));
    EXPECT_EQ(roster.Pushed("slow", 0, false, At(steps)).lateness, absl::Seconds(steps));
  }
}

TEST(LatenessTest, FadesOnceAWorkerCatchesUp) {
  Roster roster;
  for (int step = 0; step < 1050; ++step) {
    roster.Pushed("first", step, true, At(10 * step));
    roster.Pushed("other", step, true, At(10 * step + (step < 1000 ? 5 : 0)));
  }
  EXPECT_LT(roster.Find("other")->lateness, absl::Milliseconds(10));
}

TEST(LatenessTest, IgnoresAPushFromBeforeALoad) {
  Roster roster;
  roster.Pushed("a", 7, true, At(0));
  roster.ForgetProgress();
  EXPECT_EQ(roster.Pushed("b", 7, false, At(100)).lateness, absl::ZeroDuration());
  roster.Pushed("a", 2, true, At(101));
  EXPECT_EQ(roster.Pushed("b", 2, true, At(102)).lateness, absl::Seconds(1));
}

TEST(RosterTest, CountsFollowLeasesAndPushes) {
  const Settings settings = {.lease = absl::Seconds(10), .max_idle = absl::Seconds(5)};
  const auto counts = [](const Roster& roster) {
    return std::pair<int, int>(roster.num_holders(), roster.num_missing());
  };
  Roster roster;
  EXPECT_EQ(roster.Expire(settings, At(0), At(0)), absl::InfiniteFuture());
  roster.Pushed("a", 0, true, At(0));
  EXPECT_EQ(roster.Expire(settings, At(0), At(0)), At(10));
  roster.Pushed("stale", 0, false, At(1));
  EXPECT_EQ(roster.Expire(settings, At(0), At(1)), At(6));
  EXPECT_EQ(counts(roster), std::pair(2, 1));
  EXPECT_EQ(roster.Expire(settings, At(0), At(6)), At(10));
  EXPECT_EQ(counts(roster), std::pair(1, 0));
  roster.BeginStep();
  EXPECT_EQ(counts(roster), std::pair(1, 1));
  roster.Expire(settings, At(0), At(6));
  EXPECT_EQ(counts(roster), std::pair(0, 0));
}

}  // namespace
}  // namespace gradpool::test
