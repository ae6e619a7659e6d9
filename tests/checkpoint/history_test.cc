// What is left of a week's checkpoints.
#include "checkpoint/history.h"

#include "tests/support/matchers.h"

namespace gradpool::checkpoint {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::IsSupersetOf;

constexpr int kHour = 60;
constexpr int kDay = 24 * kHour;

// A daemon that writes a checkpoint of 100 bytes each minute, in which a model's step is the
// minute.
class DurableHistory : public testing::Test {
 protected:
  void Write(bool is_interim) {
    kept_.insert(kept_.begin(), {.number = ++number_,
                                 .written = absl::UnixEpoch() + absl::Minutes(minute_),
                                 .steps = steps_,
                                 .manifest = "",
                                 .since = absl::UnixEpoch(),
                                 .is_interim = is_interim,
                                 .diverging = diverging_,
                                 .bytes = 100});
    kept_.front().files = files_;
    const std::set<int64_t> chosen = ChooseKept(kept_, retention_);
    std::erase_if(kept_, [&](const Listed& one) { return !chosen.contains(one.number); });
  }

  void Train(int minutes) {
    for (; minutes > 0; --minutes) {
      steps_["m"] = ++minute_;
      Write(/*is_interim=*/false);
    }
  }

  // Of the model, in the regular checkpoints.
  std::vector<int64_t> Steps() const {
    std::vector<int64_t> steps;
    for (const Listed& one : kept_) {
      if (!one.is_interim && one.steps.contains("m")) steps.push_back(one.steps.at("m"));
    }
    return steps;
  }

  Retention retention_ = {.newest = 3};
  std::map<std::string, int64_t> steps_;
  std::vector<std::string> diverging_;
  FileSizes files_;  // That each new checkpoint has, with others.
  std::vector<Listed> kept_;
  int64_t number_ = 0;
  int64_t minute_ = 0;
};

TEST_F(DurableHistory, AfterAWeekThereAreTheNewestAndSomeOfTheLastHourAndDay) {
  Train(7 * kDay + 2 * kHour + 5);
  std::vector<int64_t> ages = Steps();
  for (int64_t& age : ages) age = minute_ - age;
  EXPECT_THAT(ages, ElementsAre(0, 1, 2, 6, 16, 26, 36, 46, 56, 126, 366, 606, 846, 1086, 1326));
}

TEST_F(DurableHistory, TheLastThatSharesNoFileWithTheNewestStaysForADay) {
  Train(33);
  files_ = {{7, 50}};
  Train(23 * kHour);
  EXPECT_THAT(Steps(), Contains(33));
  Train(2 * kHour);
  EXPECT_THAT(Steps(), testing::Not(Contains(33)));
}

TEST_F(DurableHistory, CreationsAndDeletionsPushNothingOut) {
  Train(2 * kDay);
  const std::vector<int64_t> before = Steps();
  for (int i = 0; i < 1000; ++i) {
    steps_[std::to_string(i)] = 1;
    steps_.erase(std::to_string(i - 1));
    Write(/*is_interim=*/true);
  }
  EXPECT_EQ(Steps(), before);
  EXPECT_LE(kept_.size(), before.size() + 3 + 8);
}

TEST_F(DurableHistory, ADeletedModelsLastCheckpointStaysForADayThoughSmallerOnesGoToo) {
  steps_["slip"] = 5000;
  Train(33);
  steps_.erase("slip");
  for (int i = 0; i < 23 * kHour; ++i) {
    steps_.erase("scratch");
    if (i % 2 == 0) steps_["scratch"] = 10;
    Train(1);
  }
  EXPECT_THAT(Steps(), Contains(33));
  Train(kDay);
  EXPECT_THAT(Steps(), testing::Not(Contains(33)));
}

TEST_F(DurableHistory, AJobThatDivergesForDaysKeepsAllThatItHadBefore) {
  Train(2 * kDay);
  const std::vector<int64_t> before = Steps();
  diverging_ = {"m"};
  Train(3 * kDay);
  EXPECT_THAT(Steps(), IsSupersetOf(before));
  EXPECT_LE(kept_.size(), 2 * (3 + 6 + 6));
}

TEST_F(DurableHistory, AJobThatStandsStillOrAPauseTakesLittleFromIt) {
  Train(2 * kDay);
  const int64_t oldest_but_one = Steps().end()[-2];
  for (int i = 0; i < 3 * kDay; ++i, ++minute_) Write(/*is_interim=*/false);
  EXPECT_THAT(Steps(), Contains(oldest_but_one));
}

TEST_F(DurableHistory, UnderABoundTheNewestAndTheLastSoundOneComeFirst) {
  retention_.bytes = 250;
  Train(kDay);
  diverging_ = {"m"};
  Train(kHour);
  EXPECT_THAT(Steps(), ElementsAre(kDay + kHour, kDay));
  retention_.bytes = 1;
  Train(1);
  EXPECT_THAT(Steps(), ElementsAre(minute_));
}

}  // namespace
}  // namespace gradpool::checkpoint
