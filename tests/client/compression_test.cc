// Fewer bytes on the wire, and what that may and may not change.
#include <cmath>
#include <limits>

#include "tests/client/helpers.h"

namespace gradpool::test {
namespace {

// Large enough to be split over shards.
constexpr int64_t kPackedSize = 400'000;
// Neither 16-bit type holds it.
constexpr float kFine = 1 + 0x1p-12F;

// Distinct in their magnitudes, which run from 1 to 2.
Tensor Ramp() {
  Tensor ramp = Filled(kPackedSize, 0);
  float* values = ramp.mutable_values<float>().data();
  for (int64_t i = 0; i < kPackedSize; ++i)
    values[i] =
        (i % 2 == 0 ? 1.F : -1.F) * (1 + static_cast<float>(i * 7919 % kPackedSize) / kPackedSize);
  return ramp;
}

// The greatest distance of an element from `times` that of Ramp.
double DistanceFromRamp(const Tensor& tensor, double times) {
  const Tensor ramp = Ramp();
  const float* expected = ramp.values<float>().data();
  const float* values = tensor.values<float>().data();
  double distance = 0;
  for (int64_t i = 0; i < kPackedSize; ++i)
    distance = std::max(distance, std::abs(values[i] - times * expected[i]));
  return distance;
}

class CompressionTest : public testing::Test {
 protected:
  Model OpenWith(const char* compression, const ModelSpec& spec) {
    ClientOptions options = {.timeout = kPatience};
    options.compression = Must(ParseCompression(compression));
    return Must(Must(Connect(server_.address(), options)).OpenModel(compression, spec));
  }

  // Received and sent.
  std::pair<double, double> Traffic() const {
    std::pair<double, double> bytes;
    for (const ShardInfo& shard : Must(server_.Connect().Info()).shards) {
      bytes.first += static_cast<double>(shard.bytes_received);
      bytes.second += static_cast<double>(shard.bytes_sent);
    }
    return bytes;
  }

  static Tensor Weights(const Model& model) { return Must(model.Pull()).variables.at("w"); }

  LocalServer server_;
};

TEST_F(CompressionTest, EachKindMovesTheBytesThatItPromises) {
  const struct {
    const char* name;
    double up, down;  // Bytes an element.
  } kinds[] = {{"none", 4, 4},     {"bfloat16", 2, 2},      {"float16", 2, 2},
               {"int8", 1.016, 4}, {"top-k:0.01", 0.08, 4}, {"bfloat16+int8", 1.016, 2}};
  for (const auto& kind : kinds) {
    const Model model = OpenWith(kind.name, VectorModel(kPackedSize));
    const auto before = Traffic();
    Must(model.Step({{"w", Ramp()}}, 0));
    const auto after = Traffic();
    EXPECT_NEAR((after.first - before.first) / kPackedSize, kind.up, 0.01) << kind.name;
    EXPECT_NEAR((after.second - before.second) / kPackedSize, kind.down, 0.01) << kind.name;
  }
}

TEST_F(CompressionTest, TheServerKeepsFloat32AndOnlyTrainingSeesItRounded) {
  for (const char* kind : {"bfloat16", "float16"}) {
    const ModelSpec spec = {.variables = {{"w", Filled(kPackedSize, kFine)},
                                          {"buffer", Filled(3, 0)},
                                          {"double", Tensor::Scalar<double>(kFine)}},
                            .tables = {{"t", {.dim = 1}}},
                            .optimizer = Sgd{.lr = 1},
                            .buffers = {{"buffer", BufferRule::kAverage}}};
    const Model model = OpenWith(kind, spec);
    Must(model.ImportRows("t", {Ids({5}), Tensor::Of<float>({1, 1}, {kFine})}));

    const StepResult result = Must(model.Step({{"w", Filled(kPackedSize, -kFine)},
                                               {"buffer", Filled(3, kFine)},
                                               {"t", Rows({5}, {-kFine})}},
                                              0));

    EXPECT_TRUE(IsAll(result.variables.at("w"), 2));
    EXPECT_TRUE(IsAll(result.variables.at("buffer"), kFine));
    EXPECT_EQ(result.variables.at("double").item(), kFine);
    EXPECT_TRUE(IsAll(Must(model.Lookup({{"t", Ids({5})}})).rows.at("t"), 2));
    EXPECT_TRUE(IsAll(Weights(model), 1 + kFine));
    EXPECT_TRUE(IsAll(Must(model.StateDict()).variables.at("w"), 1 + kFine));
    EXPECT_TRUE(
        IsAll(Must(model.Lookup({{"t", Ids({5})}}, {.create = false})).rows.at("t"), 1 + kFine));
  }
}

TEST_F(CompressionTest, WhatWouldOverflowFloat16TravelsAsItIs) {
  const Model model = OpenWith("float16", VectorModel(kPackedSize));
  EXPECT_TRUE(IsAll(Must(model.Step({{"w", Filled(kPackedSize, 100'001)}}, 0)).variables.at("w"),
                    -100'001));
}

TEST_F(CompressionTest, WhatIsLeftOutOfOnePushArrivesWithTheNext) {
  for (const char* kind : {"int8", "top-k:0.25"}) {
    SCOPED_TRACE(kind);
    const Model model = OpenWith(kind, VectorModel(kPackedSize));
    Must(model.Step({{"w", Ramp()}}, 0));
    EXPECT_GT(DistanceFromRamp(Weights(model), -1), 0.005);

    for (int step = 1; step <= 4; ++step) Must(model.Push({{"w", Filled(kPackedSize, 0)}}, step));

    EXPECT_LT(DistanceFromRamp(Weights(model), -1), 1e-6);
  }
}

TEST_F(CompressionTest, LeftoversKeepTheWeightOfTheirPush) {
  ModelSpec spec = VectorModel(kPackedSize);
  spec.reduction = Reduction::kSum;
  const Model model = OpenWith("top-k:0.6", spec);

  Must(model.Step({{"w", Ramp()}}, 0, {.weight = 8}));
  Must(model.Skip(1));
  Must(model.Step({{"w", Filled(kPackedSize, 0)}}, 2, {.weight = 2}));

  EXPECT_LT(DistanceFromRamp(Weights(model), -8), 1e-5);
}

TEST_F(CompressionTest, APushThatDoesNotCountLeavesNothingOverAndLosesNothing) {
  const Model model = OpenWith("top-k:0.6", VectorModel(kPackedSize));
  Must(model.Step({{"w", Ramp()}}, 0));
  Tensor bad = Filled(kPackedSize, 100);
  bad.mutable_values<float>()[kPackedSize / 2] = std::numeric_limits<float>::quiet_NaN();

  EXPECT_FALSE(Must(model.Step({{"w", Filled(kPackedSize, 100)}}, 0)).accepted);
  EXPECT_TRUE(Fails(model.Step({{"w", bad}}, 1), kInvalidArgument, {"\"w\"", "NaN"}));
  EXPECT_TRUE(Fails(model.Step({{"w", Filled(2000, 100)}}, 1), kInvalidArgument, {"[2000]"}));
  Must(model.Step({{"w", Filled(kPackedSize, 0)}}, 1));

  EXPECT_LT(DistanceFromRamp(Weights(model), -1), 1e-6);
}

TEST_F(CompressionTest, AStepThatIsGivenUpDoesNotSendItsLeftoversTwice) {
  const Model model = OpenWith("top-k:0.6", VectorModel(kPackedSize, {.quorum = 1}));
  const NamedGradients zeros = {{"w", Filled(kPackedSize, 0)}};
  Must(model.Step({{"w", Ramp()}}, 0));
  Must(model.Reconfigure([](Settings& settings) { settings.quorum = 2; }));

  const auto has_counted = [&] { return Must(model.Info()).num_accumulated == 1; };
  EXPECT_TRUE(Fails(model.Step(zeros, 1, {.call = {.interrupted = has_counted}}), kCancelled));
  Must(model.Reconfigure([](Settings& settings) { settings.quorum = 1; }));
  Must(model.Step(zeros, 2));

  EXPECT_LT(DistanceFromRamp(Weights(model), -1), 1e-6);
}

TEST_F(CompressionTest, LeftoversDoNotOutliveALoad) {
  const Model model = OpenWith("top-k:0.6", VectorModel(kPackedSize));
  const ModelState zeros = Must(model.StateDict());
  Must(model.Step({{"w", Ramp()}}, 0));

  Must(model.LoadStateDict(zeros));
  Must(model.Step({{"w", Filled(kPackedSize, 0)}}, Must(model.Pull()).step));

  EXPECT_TRUE(IsAll(Weights(model), 0));
}

TEST_F(CompressionTest, OptionsThatMakeNoSenseAreRefused) {
  ClientOptions options;
  options.compression = {.round_to = DType::kInt32};
  EXPECT_TRUE(Fails(Connect(server_.address(), options), kInvalidArgument, {"round_to is int32"}));
  options.compression = {.top_k_share = 2};
  EXPECT_TRUE(Fails(Connect(server_.address(), options), kInvalidArgument, {"top_k_share is 2"}));
}

}  // namespace
}  // namespace gradpool::test
