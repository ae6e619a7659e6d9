#include <cmath>

#include "tests/support/matchers.h"

namespace gradpool::test {
namespace {

using absl::StatusCode;
using testing::ElementsAre;

TEST(DTypeTest, SixteenBitFloatsRoundToNearestEven) {
  EXPECT_EQ(Float16(1).bits, 0x3C00);
  EXPECT_EQ(static_cast<float>(Float16(2049)), 2048);
  EXPECT_EQ(static_cast<float>(Float16(2051)), 2052);
  EXPECT_EQ(static_cast<float>(Float16(2049 + 1e-9)), 2050) << "rounded twice";
  EXPECT_EQ(static_cast<float>(Float16(65519)), 65504);
  EXPECT_EQ(static_cast<float>(Float16(-65520)), -HUGE_VALF);
  EXPECT_EQ(Float16(0x1p-24).bits, 1);
  EXPECT_EQ(Float16(0x1p-25).bits, 0);
  EXPECT_EQ(Float16(0x1.01p-25).bits, 1);
  EXPECT_EQ(BFloat16(1).bits, 0x3F80);
  EXPECT_EQ(static_cast<float>(BFloat16(257)), 256);
  EXPECT_EQ(static_cast<float>(BFloat16(259)), 260);
  EXPECT_TRUE(std::isnan(static_cast<float>(BFloat16(std::nan("")))));
}

TEST(DTypeTest, NamesGoBothWays) {
  EXPECT_EQ(Must(ParseDType(DTypeName(DType::kBFloat16))), DType::kBFloat16);
  EXPECT_TRUE(Fails(ParseDType("f32"), StatusCode::kInvalidArgument, {"\"f32\"", "float32"}));
}

TEST(ShapeTest, RefusesSizesThatCannotExist) {
  constexpr int64_t kHuge = int64_t{1} << 40;
  EXPECT_EQ(Must(ByteSize(DType::kFloat64, {2, 3})), 48);
  EXPECT_EQ(Must(ByteSize(DType::kFloat32, {0, kHuge})), 0);
  for (const Shape& shape : {Shape{kHuge, kHuge}, Shape{0, kHuge, kHuge}}) {
    EXPECT_TRUE(Fails(ByteSize(DType::kBool, shape), StatusCode::kInvalidArgument, {"overflows"}));
  }
  EXPECT_TRUE(Fails(ByteSize(DType::kBool, {-1}), StatusCode::kInvalidArgument, {"negative"}));
  EXPECT_TRUE(Fails(ByteSize(DType::kBool, Shape(33, 1)), StatusCode::kInvalidArgument, {"rank"}));
}

TEST(ShapeTest, PartialShapesAdmitWhatTheyDoNotContradict) {
  const PartialShape rows = {kUnknownDim, 3};
  EXPECT_TRUE(rows.Admits({7, 3}));
  EXPECT_FALSE(rows.Admits({7, 4}));
  EXPECT_FALSE(rows.Admits({3}));
  EXPECT_TRUE(PartialShape().Admits({1, 2, 3}));
  EXPECT_FALSE(PartialShape(Shape{}).Admits({1}));
  EXPECT_EQ(ToString(rows), "[?, 3]");
}

TEST(TensorTest, ViewsShareElementsAndClonesDoNot) {
  Tensor matrix = Tensor::Of<float>({3, 2}, {1, 2, 3, 4, 5, 6});
  EXPECT_TRUE(matrix.IsExclusive());
  const Tensor clone = matrix.Clone();
  const Tensor row = matrix.Rows(1, 2).Reshape({2});
  EXPECT_FALSE(matrix.IsExclusive());
  matrix.mutable_values<float>()[2] = 9;
  EXPECT_THAT(row.ToDoubles(), ElementsAre(9, 4));
  EXPECT_THAT(clone.ToDoubles(), ElementsAre(1, 2, 3, 4, 5, 6));
}

TEST(TensorTest, BorrowedMemoryIsNeverExclusive) {
  const auto owner = std::make_shared<float>(1);
  EXPECT_FALSE(Tensor::Borrow(DType::kFloat32, {}, owner.get(), nullptr).IsExclusive());
  EXPECT_TRUE(Tensor::Adopt(DType::kFloat32, {}, owner.get(), owner).IsExclusive());
}

TEST(TensorTest, CastToIntegerTruncatesAndClamps) {
  EXPECT_THAT(Floats({-1.9, 1.9, 1e20, -1e20, std::nanf("")}).Cast(DType::kInt32).ToDoubles(),
              ElementsAre(-1, 1, INT32_MAX, INT32_MIN, 0));
}

}  // namespace
}  // namespace gradpool::test
