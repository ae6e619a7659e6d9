#include "base/memory/memory_budget.h"

#include <map>
#include <string>

#include "tests/support/matchers.h"

namespace gradpool::test {
namespace {

constexpr auto kExhausted = absl::StatusCode::kResourceExhausted;

class Bounded : public testing::Test {
 protected:
  MemoryBudget::Ticket Reserve(const std::string& name, uint64_t bytes) {
    return budget_->Reserve(bytes, [this, name](absl::StatusOr<Charge> granted) {
      order_ += name;
      answers_[name] = std::move(granted);
    });
  }

  const std::shared_ptr<MemoryBudget> budget_ = std::make_shared<MemoryBudget>(100);
  std::string order_;
  std::map<std::string, absl::StatusOr<Charge>> answers_;
};

TEST_F(Bounded, AChargeCountsOnceUntilItsLastOwnerIsGone) {
  Charge charge = Must(budget_->TryReserve(30, "a push"));
  {
    const Charge moved = std::move(charge);
    EXPECT_EQ(budget_->usage().in_flight, 30);
  }
  EXPECT_EQ(budget_->usage().in_flight, 0);
  charge = budget_->Hold(10);
  charge = budget_->Hold(500);
  EXPECT_EQ(budget_->usage().in_flight, 500);
}

TEST_F(Bounded, ARefusalNamesTheLimitAndItsFlag) {
  const Charge stored = Must(budget_->Store(60, 0, "a model"));
  EXPECT_TRUE(budget_->TryReserve(40, "a push").ok());
  EXPECT_TRUE(Fails(budget_->TryReserve(41, "a push").status(), kExhausted,
                    {"a push needs 41 B", "--max-memory", "100 B", "60 B is stored"}));
  EXPECT_TRUE(Fails(budget_->TryReserve(UINT64_MAX, "a push").status(), kExhausted));
}

TEST_F(Bounded, ReservationsAreFirstComeFirstServed) {
  Charge held = budget_->Hold(60);
  Reserve("a", 50);
  Reserve("b", 10);
  Reserve("c", 50);
  EXPECT_EQ(order_, "");
  EXPECT_TRUE(Fails(budget_->TryReserve(1, "a push").status(), kExhausted));
  held.Release();
  EXPECT_EQ(order_, "ab");
  answers_["a"]->Release();
  EXPECT_EQ(order_, "abc");
}

TEST_F(Bounded, ACancelledReservationMakesWayAndIsNeverGranted) {
  const Charge held = budget_->Hold(60);
  const auto first = Reserve("a", 50);
  const auto second = Reserve("b", 10);
  EXPECT_TRUE(budget_->Cancel(first));
  EXPECT_EQ(order_, "b");
  EXPECT_FALSE(budget_->Cancel(first));
  EXPECT_FALSE(budget_->Cancel(second));
}

TEST_F(Bounded, WhatCanNoLongerFitIsRefusedWithoutWaitingItsTurn) {
  const Charge held = budget_->Hold(90);
  Reserve("a", 20);
  Reserve("b", 80);
  const Charge stored = Must(budget_->Store(30, 0, "a model"));
  EXPECT_EQ(order_, "b");
  EXPECT_TRUE(Fails(answers_["b"].status(), kExhausted, {"80 B"}));
}

TEST_F(Bounded, LaterStateLeavesRoomForAnEarlierModelsPush) {
  Charge model = Must(budget_->Store(40, 30, "a model"));
  Charge table = budget_->StoreNothing();
  Must(table.Resize(30, "a table"));
  EXPECT_TRUE(Fails(table.Resize(31, "a table"), kExhausted, {"a table", "30 B left over"}));
  EXPECT_TRUE(Fails(budget_->Store(1, 0, "another").status(), kExhausted, {"another"}));
  EXPECT_EQ(budget_->usage().stored, 70);
  model.Release();
  Must(table.Resize(100, "a table"));
}

TEST_F(Bounded, StateForcedPastTheLimitLeavesNoRoomButCanShrink) {
  Charge sum = budget_->StoreNothing();
  sum.ForceResize(150);
  EXPECT_TRUE(Fails(budget_->TryReserve(1, "a push").status(), kExhausted));
  Must(sum.Resize(120, "a sum"));
  EXPECT_EQ(budget_->usage().stored, 120);
}

}  // namespace
}  // namespace gradpool::test
