// Bare accumulators, dense and sparse.
#include <atomic>
#include <cmath>

#include "tests/client/helpers.h"

namespace gradpool::test {
namespace {

class AccumulatorTest : public testing::Test {
 protected:
  Accumulator Dense(const AccumulatorSpec& spec = {}) {
    return Must(client.OpenAccumulator("g", spec));
  }
  SparseAccumulator Sparse(const AccumulatorSpec& spec = {}) {
    return Must(client.OpenSparseAccumulator("e", spec));
  }

  LocalServer server;
  Client client = server.Connect();
};

TEST_F(AccumulatorTest, TakeReturnsEverythingThatIsIn) {
  const Accumulator sum = Dense();
  for (const float value : {1, 2, 3, 10}) EXPECT_TRUE(Must(sum.Apply(Tensor::Scalar(value), 0)));
  EXPECT_EQ(Must(sum.Info()).num_accumulated, 4);

  EXPECT_EQ(Must(sum.Take(3)).item(), 4);

  const AccumulatorInfo info = Must(sum.Info());
  EXPECT_EQ(info.name, "g");
  EXPECT_EQ(info.global_step, 1);
  EXPECT_EQ(info.num_accumulated, 0);
  EXPECT_EQ(info.accepted, 4);
}

TEST_F(AccumulatorTest, AWaitingTakeEndsTheStepAtItsCount) {
  const Accumulator sum = Dense();
  auto taken = sum.TakeAsync(3);
  AwaitWaiters(sum, 1);

  for (const float value : {1, 2, 3}) EXPECT_TRUE(Must(sum.Apply(Tensor::Scalar(value), 0)));
  EXPECT_FALSE(Must(sum.Apply(Tensor::Scalar(10.F), 0)));

  EXPECT_EQ(Must(taken.get()).item(), 2);
  EXPECT_EQ(Must(sum.Info()).stale, 1);
}

TEST_F(AccumulatorTest, TakesAreServedInOrder) {
  const Accumulator sum = Dense({.reduction = Reduction::kSum});
  auto large = sum.TakeAsync(2);
  AwaitWaiters(sum, 1);
  auto small = sum.TakeAsync(1);
  AwaitWaiters(sum, 2);

  Must(sum.Apply(Floats({1}), 0));
  Must(sum.Apply(Floats({2}), 0));
  Must(sum.Apply(Floats({7}), 1));

  EXPECT_EQ(Must(large.get()).item(), 3);
  EXPECT_EQ(Must(small.get()).item(), 7);
}

TEST_F(AccumulatorTest, SetGlobalStepKeepsTheSum) {
  const Accumulator sum = Dense({.reduction = Reduction::kSum});
  Must(sum.Apply(Floats({1}), 0));
  Must(sum.SetGlobalStep(5));

  EXPECT_FALSE(Must(sum.Apply(Floats({10}), 4)));
  EXPECT_TRUE(Must(sum.Apply(Floats({2}), 5)));
  EXPECT_EQ(Must(sum.Take(2)).item(), 3);
  EXPECT_EQ(Must(sum.Info()).global_step, 6);
}

TEST_F(AccumulatorTest, HalfPrecisionIsSummedInSingle) {
  const Accumulator mean = Dense({.dtype = DType::kFloat16});
  int64_t step = 0;
  for (const double value : {60000.0, std::ldexp(1.0, -24)}) {
    for (int i = 0; i < 4; ++i) Must(mean.Apply(Tensor::Full(DType::kFloat16, {}, value), step));
    EXPECT_EQ(Must(mean.Take(4)).item(), value);
    ++step;
  }
}

TEST_F(AccumulatorTest, TheSparseMeanDividesEachRowByItsOwnCount) {
  const SparseAccumulator mean = Sparse({.shape = {3, 1}});
  Must(mean.Apply(Rows({0, 1}, {2, 2}), 0));
  Must(mean.Apply(Rows({2, 0}, {6, 4}), 0));

  const IndexedSlices taken = Must(mean.TakeAsync(2).get());

  EXPECT_THAT(taken.indices.ToDoubles(), ElementsAre(0, 1, 2));
  EXPECT_THAT(taken.values.ToDoubles(), ElementsAre(3, 2, 6));
  EXPECT_EQ(taken.dense_shape, Shape({3, 1}));
  EXPECT_TRUE(Must(mean.Info()).sparse);
}

TEST_F(AccumulatorTest, TheSparseSumAddsRows) {
  const SparseAccumulator sum = Sparse({.reduction = Reduction::kSum});
  Must(sum.Apply(Rows({0, 1}, {2, 2}), 0));
  Must(sum.Apply(Rows({0, 2}, {4, 6}), 0));

  EXPECT_THAT(Must(sum.Take(2)).values.ToDoubles(), ElementsAre(6, 2, 6));
}

TEST_F(AccumulatorTest, RefusesADenseGradientThatDoesNotFit) {
  const Accumulator sum = Dense({.shape = {kUnknownDim}});
  Must(sum.Apply(Floats({1, 2}), 0));

  EXPECT_TRUE(Fails(sum.Apply(Tensor::Vector<double>({1, 2}), 0), kInvalidArgument,
                    {"\"g\"", "float64", "float32"}));
  EXPECT_TRUE(Fails(sum.Apply(Tensor::Scalar(1.F), 0), kInvalidArgument, {"[]", "[?]"}));
  EXPECT_TRUE(Fails(sum.Apply(Floats({1, 2, 3}), 0), kInvalidArgument, {"[3]", "[2]"}));
  EXPECT_TRUE(Fails(sum.Apply(Filled(kChunkedSize, 1), 0), kInvalidArgument, {"[2]"}));
  EXPECT_TRUE(
      Fails(sum.Apply(Tensor::Outline(DType::kFloat32, {2}), 0), kInvalidArgument, {"outline"}));
  EXPECT_TRUE(Fails(sum.Take(0), kInvalidArgument, {"num_required is 0"}));

  EXPECT_EQ(Must(sum.Info()).num_accumulated, 1);
  EXPECT_THAT(Must(sum.Take(1)).ToDoubles(), ElementsAre(1, 2));
}

TEST_F(AccumulatorTest, RefusesSlicesThatDoNotFit) {
  const SparseAccumulator sum = Sparse({.shape = {3, 1}});
  const Tensor row = Rows({0}, {1}).values;

  EXPECT_TRUE(Fails(sum.Apply(Rows({3}, {1}), 0), kInvalidArgument, {"\"e\"", "index 3"}));
  EXPECT_TRUE(Fails(sum.Apply(Rows({-1}, {1}), 0), kInvalidArgument, {"index -1"}));
  EXPECT_TRUE(Fails(sum.Apply({Ids({0, 1}), row}, 0), kInvalidArgument, {"2 indices"}));
  EXPECT_TRUE(Fails(sum.Apply({Floats({0}), row}, 0), kInvalidArgument, {"int64"}));
  EXPECT_TRUE(Fails(sum.Apply({Ids({0}), row, Shape{4, 1}}, 0), kInvalidArgument, {"[4, 1]"}));
  EXPECT_EQ(Must(sum.Info()).num_accumulated, 0);
}

TEST_F(AccumulatorTest, RefusesASpecThatMakesNoSense) {
  EXPECT_TRUE(Fails(client.OpenAccumulator("g", {.dtype = DType::kInt32}), kInvalidArgument,
                    {"int32", "float32"}));
  EXPECT_TRUE(Fails(client.OpenAccumulator("g", {.shape = {-2}}), kInvalidArgument, {"-2"}));
  EXPECT_TRUE(Fails(client.OpenAccumulator("g", {.shape = {1, int64_t{1} << 62, 8}}),
                    kInvalidArgument, {"\"g\""}));
  EXPECT_TRUE(Fails(client.OpenSparseAccumulator(""), kInvalidArgument, {"name"}));
  EXPECT_TRUE(Must(client.Info()).accumulators.empty());
}

TEST_F(AccumulatorTest, ATakeThatTimesOutConsumesNothing) {
  const Accumulator mean = Dense();
  Must(mean.Apply(Floats({1}), 0));

  EXPECT_TRUE(Fails(mean.Take(2, kBriefly), kDeadlineExceeded));

  AwaitWaiters(mean, 0);
  EXPECT_TRUE(Must(mean.Apply(Floats({3}), 0)));
  EXPECT_EQ(Must(mean.Take(2)).item(), 2);
}

TEST_F(AccumulatorTest, ATakeThatIsInterruptedLeavesTheQueue) {
  const Accumulator mean = Dense();
  Must(mean.Apply(Floats({1}), 0));
  std::atomic<bool> interrupted = false;
  auto blocker = mean.TakeAsync(2, {.interrupted = [&] { return interrupted.load(); }});
  AwaitWaiters(mean, 1);
  auto behind = mean.TakeAsync(1);
  AwaitWaiters(mean, 2);

  interrupted = true;

  EXPECT_TRUE(Fails(blocker.get(), kCancelled, {"interrupted"}));
  EXPECT_EQ(Must(behind.get()).item(), 1);
}

TEST_F(AccumulatorTest, OneOfTheSameNameIsANewIncarnation) {
  const Accumulator old = Dense();
  Must(client.Delete("g"));
  EXPECT_TRUE(Fails(old.Apply(Floats({1}), 0), kNotFound, {"\"g\""}));
  const Accumulator fresh = Dense();

  // Its step would pass, but it belongs to another history. The handle then follows the name.
  EXPECT_FALSE(Must(old.Apply(Floats({1}), 7)));
  EXPECT_TRUE(Must(old.Apply(Floats({2}), 0)));
  EXPECT_EQ(Must(fresh.Take(1)).item(), 2);
}

}  // namespace
}  // namespace gradpool::test
