#include "model/workers/pace.h"

#include <gtest/gtest.h>

namespace gradpool::test {
namespace {

class PaceTest : public testing::Test {
 protected:
  // Returns the pace after the last of them.
  double Step(int count, absl::Duration each) {
    for (int i = 0; i < count; ++i) pace_.Stepped(now_ += each);
    return pace_.StepsPerSecond(now_);
  }

  Pace pace_;
  absl::Time now_;
};

TEST_F(PaceTest, FollowsTheLatestSteps) {
  EXPECT_EQ(Step(1, absl::Seconds(1)), 0);
  EXPECT_EQ(Step(40, absl::Milliseconds(250)), 4);
  EXPECT_EQ(Step(40, absl::Milliseconds(500)), 2);
  EXPECT_DOUBLE_EQ(Step(2, absl::Minutes(1)), 1.0 / 60);
}

TEST_F(PaceTest, IsZeroInAPauseAndForgetsItAfterwards) {
  Step(40, absl::Seconds(1));
  EXPECT_EQ(pace_.StepsPerSecond(now_ + absl::Seconds(4)), 1);

  now_ += absl::Minutes(10);

  EXPECT_EQ(pace_.StepsPerSecond(now_), 0);
  EXPECT_EQ(Step(2, absl::Seconds(1)), 1);
}

}  // namespace
}  // namespace gradpool::test
