// Following, trimming and copying a model's tables. tests/python/test_serving.py has the rest.
#include "gradpool/mirror.h"
#include "tests/client/helpers.h"

namespace gradpool::test {
namespace {

using ::testing::ElementsAre;

TEST(ServingTest, AMirrorFollowsATableIntoTomorrowsModel) {
  const LocalServer server;
  const Client client = server.Connect();
  const Model today = Must(client.OpenModel("today", TableModel(1)));
  Mirror mirror;
  EXPECT_TRUE(Fails(mirror.Lookup(Ids({1})), absl::StatusCode::kFailedPrecondition));
  Must(today.Step({{"t", Rows({1, 2, 3}, {1, 2, 3})}}, 0));
  Must(mirror.Apply(Must(today.Changes("t", mirror.cursor()))));

  Must(today.Step({{"t", Rows({3, 4}, {1, 1})}}, 1));
  Must(today.DeleteRows("t", Ids({1})));
  Must(today.ReconfigureTable("t", [](Table& table) { table.evict_after = 2; }));
  const TableChanges changes = Must(today.Changes("t", mirror.cursor()));
  EXPECT_FALSE(changes.is_full);
  EXPECT_THAT(changes.ids.ToDoubles(), ElementsAre(3, 4));
  Must(mirror.Apply(changes));
  const Mirror::Rows served = Must(mirror.Lookup(Ids({1, 2, 3, 4}), Tensor::Scalar(9.F)));
  EXPECT_THAT(served.rows.ToDoubles(), ElementsAre(9, -2, -4, -1));
  EXPECT_THAT(served.found.ToDoubles(), ElementsAre(0, 1, 1, 1));
  EXPECT_EQ(served.step, 2);

  ModelSpec spec = TableModel(1);
  spec.tables["t"].evict_after = 2;
  spec.tables["u"] = {.dim = 2};
  const Model tomorrow = Must(client.OpenModel("tomorrow", spec, {.warm_start = "today"}));
  const WarmStart report = tomorrow.warm_start().value_or(WarmStart());
  EXPECT_THAT(report.copied, ElementsAre("t"));
  EXPECT_THAT(report.not_copied, ElementsAre(testing::Pair("u", "it is new")));
  Must(tomorrow.Step({}, 0));
  const LookupResult found = Must(
      tomorrow.Lookup({{"t", Ids({2, 3})}}, {.create = false, .defaults = {{"t", Floats({7})}}}));
  EXPECT_THAT(found.rows.at("t").ToDoubles(), ElementsAre(7, -4));
  EXPECT_THAT(found.found.at("t").ToDoubles(), ElementsAre(0, 1));
  EXPECT_TRUE(Fails(today.ReconfigureTable("t", [](Table& table) { table.dim = 2; }),
                    absl::StatusCode::kInvalidArgument, {"\"dim\" cannot be changed"}));
}

}  // namespace
}  // namespace gradpool::test
