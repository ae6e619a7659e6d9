// The packed forms of a gradient.
#include "wire/frames/codecs.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <random>
#include <vector>

#include "gradpool/transport.h"
#include "tests/support/matchers.h"

namespace gradpool::test {
namespace {

using enum absl::StatusCode;
using testing::ElementsAre;

// Of very different magnitudes.
std::vector<float> Random(size_t size, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<float> values(size);
  for (size_t i = 0; i < size; ++i)
    values[i] = std::normal_distribution<float>()(random) * std::pow(10.F, i / 256 % 7 * 3.F - 9);
  return values;
}

template <typename Packed>
std::vector<float> Unpacked(const Packed& packed, size_t size) {
  Must(wire::CheckPacked(packed, static_cast<int64_t>(size)));
  std::vector<float> values(size, std::nanf(""));
  wire::Unpack(packed, values);
  return values;
}

TEST(Int8Test, EachElementIsWithinHalfAStepOfItsBlockAndTheRestIsLeftOver) {
  for (const size_t size : {1, 255, 256, 257, 5003}) {
    const std::vector<float> whole = Random(size, size);
    std::vector<float> rest = whole;

    const std::vector<float> sent = Unpacked(wire::PackInt8(rest), size);

    for (size_t i = 0; i < size; ++i) {
      float largest = 0;
      for (size_t j = i / 256 * 256; j < std::min(size, i / 256 * 256 + 256); ++j)
        largest = std::max(largest, std::abs(whole[j]));
      ASSERT_LE(std::abs(sent[i] - whole[i]), largest / 127 * 0.501F) << i;
      ASSERT_NEAR(sent[i] + rest[i], whole[i], largest * 1e-6F) << i;
    }
  }
}

TEST(Int8Test, ZerosAndExtremesStayFinite) {
  using Limits = std::numeric_limits<float>;
  for (const float value : {0.F, Limits::denorm_min(), Limits::min(), Limits::max()}) {
    std::vector<float> rest = {value, -value};
    const std::vector<float> sent = Unpacked(wire::PackInt8(rest), 2);
    EXPECT_FLOAT_EQ(sent[0] + rest[0], value);
    EXPECT_FLOAT_EQ(sent[1] + rest[1], -value);
  }
}

TEST(TopKTest, TakesExactlyTheGreatestMagnitudes) {
  const std::vector<float> whole = Random(4000, 1);
  std::vector<float> magnitudes(whole.size());
  std::ranges::transform(whole, magnitudes.begin(), [](float value) { return std::abs(value); });
  std::ranges::sort(magnitudes, std::greater());
  for (const int64_t count : {1, 2, 400, 3999, 4000}) {
    std::vector<float> rest = whole;

    const std::vector<float> sent = Unpacked(wire::PackTopK(rest, count), whole.size());

    for (size_t i = 0; i < whole.size(); ++i) {
      ASSERT_EQ(sent[i], std::abs(whole[i]) >= magnitudes[count - 1] ? whole[i] : 0) << i;
      ASSERT_EQ(sent[i] + rest[i], whole[i]) << i;
    }
  }
}

TEST(TopKTest, OfEqualMagnitudesItTakesTheFirst) {
  std::vector<float> rest = {1, -1, 3, 1, 0};
  EXPECT_THAT(Unpacked(wire::PackTopK(rest, 3), 5), ElementsAre(1, -1, 3, 0, 0));
  std::vector<float> zeros(5);
  EXPECT_THAT(wire::PackTopK(zeros, 2).positions.ToDoubles(), ElementsAre(0, 1));
}

TEST(PackedTest, WhatDoesNotFitItsShapeIsRefused) {
  const auto top = [](const std::vector<int32_t>& positions) {
    return wire::CheckPacked(wire::TopK{Tensor::Vector(positions), Floats({1, 2})}, 4);
  };
  Must(top({0, 3}));
  EXPECT_TRUE(Fails(top({0, 4}), kInvalidArgument, {"position 4"}));
  EXPECT_TRUE(Fails(top({-1, 0}), kInvalidArgument, {"position -1"}));
  EXPECT_TRUE(Fails(top({2, 2}), kInvalidArgument, {"position 2"}));
  EXPECT_TRUE(Fails(top({0}), kInvalidArgument, {"values", "float32[1]"}));

  std::vector<float> values(256);
  EXPECT_TRUE(Fails(wire::CheckPacked(wire::PackInt8(values), 257), kInvalidArgument, {"codes"}));
}

TEST(Float16Test, FitsUpToItsLargestNumber) {
  EXPECT_TRUE(wire::FitFloat16(std::vector{1.F, -65504.F}));
  EXPECT_FALSE(wire::FitFloat16(std::vector{1.F, -65600.F}));
  EXPECT_FALSE(wire::FitFloat16(std::vector{std::nanf(""), 1.F}));
}

TEST(ParsingTest, CompressionIsReadAsPeopleWriteIt) {
  using enum Compression::Gradients;
  EXPECT_EQ(Must(ParseCompression("none")).round_to, std::nullopt);
  EXPECT_EQ(Must(ParseCompression(" BFloat16\n")).round_to, DType::kBFloat16);
  EXPECT_EQ(Must(ParseCompression("int8")).gradients, kInt8);
  EXPECT_EQ(Must(ParseCompression("int4")).gradients, kInt4);
  const Compression both = Must(ParseCompression("top-k:0.25 + float16"));
  EXPECT_EQ(both.round_to, DType::kFloat16);
  EXPECT_EQ(both.gradients, kTopK);
  EXPECT_EQ(both.top_k_share, 0.25);
  for (const char* wrong : {"", "int2", "int8+top-k", "float16+bfloat16", "top-k:", "int8+"})
    EXPECT_TRUE(Fails(ParseCompression(wrong), kInvalidArgument, {"bfloat16+int8"})) << wrong;
  for (const char* wrong : {"top-k:0", "top-k:10", "top-k:nan"})
    EXPECT_TRUE(Fails(ParseCompression(wrong), kInvalidArgument, {"at most 1"})) << wrong;
}

TEST(ParsingTest, ATransportIsReadByItsName) {
  EXPECT_EQ(Must(ParseTransport("gRPC")), Transport::kGrpc);
  EXPECT_EQ(Must(ParseTransport("shm")), Transport::kSharedMemory);
  EXPECT_TRUE(Fails(ParseTransport("tcp"), kInvalidArgument, {"\"tcp\"", "auto, grpc or shm"}));
}

}  // namespace
}  // namespace gradpool::test
