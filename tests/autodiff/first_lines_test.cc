// What a user writes first. It is outside gradpool's namespaces, as a user's code is.
#include <vector>

#include "gradpool/autodiff.h"
#include "tests/autodiff/support.h"

namespace first_lines {
namespace {

namespace ad = gradpool::autodiff;
using ad::Elements;
using gradpool::Tensor;
using testing::ElementsAre;

TEST(FirstLinesTest, AssignmentsRebindAndAreDifferentiated) {
  ad::EagerContext context;
  ad::Tape tape(context);
  const ad::Value start = tape.Watch(Tensor::Scalar(3.0));
  ad::Value x = start;
  x += x;
  x *= start;
  x -= 2;
  x /= 4;
  EXPECT_EQ(start.item(), 3);
  EXPECT_EQ(x.item(), 4);
  EXPECT_EQ(tape.Gradients(x, {start})[0].item(), 3);
}

TEST(FirstLinesTest, ComparisonsAndNumbersWorkElementByElement) {
  const ad::Value x = Tensor::Vector<float>({-1, 0, 2});
  EXPECT_THAT(Elements(x >= 0.0), ElementsAre(0, 1, 1));
  EXPECT_THAT(Elements(x <= 0), ElementsAre(1, 1, 0));
  EXPECT_THAT(Elements(x == Abs(x)), ElementsAre(0, 1, 1));
  EXPECT_THAT(Elements(2 != x), ElementsAre(1, 1, 0));
  EXPECT_THAT(Elements(Pow(x, 2.0)), ElementsAre(1, 0, 4));
  EXPECT_THAT(Elements(Pow(x, 3)), ElementsAre(-1, 0, 8));
  EXPECT_THAT(Elements(Pow(x, 4)), ElementsAre(1, 0, 16));
  EXPECT_THAT(Elements(Pow(2, x)), ElementsAre(0.5, 1, 4));
  EXPECT_THAT(Elements(Maximum(x, 0.0)), ElementsAre(0, 0, 2));
  EXPECT_THAT(Elements(Minimum(1, x)), ElementsAre(-1, 0, 1));
  EXPECT_TRUE(Sum(x) == 1);
  EXPECT_FALSE(Sum(x) != 1);
}

TEST(FirstLinesTest, AnAxisNeedsNoBraces) {
  const ad::Value x = Tensor::Of<float>({2, 2}, {1, 2, 3, 4});
  EXPECT_THAT(Elements(Sum(x, 0)), ElementsAre(4, 6));
  EXPECT_THAT(Elements(Mean(x, -1)), ElementsAre(1.5, 3.5));
  EXPECT_EQ(Max(x, 1, /*keep_dims=*/true).shape(), gradpool::PartialShape({2, 1}));
  EXPECT_THAT(Elements(Sum(x, {})), ElementsAre(1, 2, 3, 4));
}

TEST(FirstLinesTest, ATensorIsAnOperand) {
  const Tensor t = Tensor::Vector({-1.F, 2.F});
  EXPECT_EQ(Describe(t), "float32[2]");
  EXPECT_EQ(Describe(Tensor::Vector({3})), "int32[1]");
  EXPECT_THAT(Elements(Relu(t)), ElementsAre(0, 2));
  EXPECT_THAT(Elements(t * 2.0), ElementsAre(-2, 4));
  EXPECT_THAT(Elements(-t + t * t), ElementsAre(2, 2));
}

TEST(FirstLinesTest, ShapesGoBetweenTensorsAndValues) {
  const ad::Value x = Tensor::Of<float>({1, 2}, {1, 2});
  const Tensor t = Tensor::Of<float>({2, 1}, {0, 0});
  EXPECT_EQ(Reshape(x, t.shape()).tensor().shape(), t.shape());
  EXPECT_EQ(Reshape(t, x.shape()).shape(), x.shape());
  EXPECT_EQ(Describe(Tensor::Zeros(x.dtype(), x.shape())), "float32[1, 2]");
  EXPECT_EQ(x.shape()[-1], 2);

  ad::TracingContext trace;
  const ad::Value batch = trace.Placeholder("batch", {x.dtype(), {gradpool::kUnknownDim, 3}});
  EXPECT_EQ(batch.shape()[1], 3);
  EXPECT_TRUE(ad::Throws([&] { batch.shape()[0]; }, {"axis 0", "[?, 3]", "Dimension"}));
  EXPECT_TRUE(ad::Throws([&] { Tensor::Zeros(x.dtype(), batch.shape()); }, {"[?, 3]"}));
}

TEST(FirstLinesTest, AVectorOfLayersIsInitialized) {
  const std::vector<ad::Dense> layers = {{"a", 1, 2}, {"b", 2, 1}};
  EXPECT_EQ(ad::InitialWeights(1, layers).at("b/kernel").ToDoubles(),
            layers[1].Initialize(1).at("b/kernel").ToDoubles());
}

TEST(FirstLinesTest, AForgottenWatchSaysSoAndNamesTheValue) {
  ad::EagerContext context;
  ad::Tape tape(context);
  const ad::Value late = context.Import(Tensor::Scalar(1.0));
  const ad::Value forgotten = context.Import(Tensor::Vector<double>({1, 2}));
  const ad::Value y = late * forgotten;
  tape.Watch(late);
  const ad::Values gradients = tape.Gradients(y, {late, forgotten});
  EXPECT_TRUE(gradients[1].is_absent());
  EXPECT_TRUE(ad::Throws([&] { gradients[1].item(); },
                         {"source 1, the float64[2]", "not watching", "call Watch"}));
  EXPECT_TRUE(
      ad::Throws([&] { Sub(forgotten, gradients[1]); }, {"input 1 is absent", "call Watch"}));
  EXPECT_TRUE(ad::Throws([&] { gradients[0].item(); }, {"source 0", "only before its Watch"}));

  ad::TracingContext trace;
  const ad::Value x = trace.Placeholder("slope", ad::NumberType());
  EXPECT_TRUE(ad::Throws([&] { trace.NameOf(ad::Tape(trace).Gradients(x * x, {x})[0]); },
                         {"\"slope\"", "call Watch"}));
}

}  // namespace
}  // namespace first_lines
