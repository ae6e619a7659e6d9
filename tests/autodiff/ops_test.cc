// What the conformance cases leave out: bad input, float32 at its edges, large shapes, and layers.
#include <limits>

#include "autodiff/op.h"
#include "tests/autodiff/support.h"

namespace gradpool::autodiff {
namespace {

using test::Floats;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

Value Zeros(const Shape& shape, DType dtype = DType::kFloat32) {
  return Tensor::Zeros(dtype, shape);
}

// Small whole numbers in no order, whose sums and products are exact.
Tensor Scrambled(const Shape& shape) {
  Tensor tensor = Tensor::Uninitialized(DType::kFloat32, shape);
  int64_t i = 0;
  for (float& value : tensor.mutable_values<float>()) {
    value = static_cast<float>(i * i % 11 - 5);
    ++i;
  }
  return tensor;
}

TEST(OpsTest, BadInputIsAnErrorThatShowsTheOpAndItsInputs) {
  using enum Padding;
  const Value matrix = Zeros({2, 3});
  const Value images = Zeros({1, 4, 4, 2});
  constexpr int64_t kHuge = int64_t{1} << 40;
  const struct {
    std::function<void()> misuse;
    const char* message;
  } kCases[] = {
      {[&] { MatMul(matrix, Zeros({4, 5})); },
       "MatMul(float32[2, 3], float32[4, 5]): the inner dimensions differ: 3 and 4"},
      {[&] { MatMul(matrix, Zeros({3})); }, "input 1 has rank 1, expected 2"},
      {[&] { BatchMatMul(Zeros({2, 1, 1}), Zeros({3, 1, 1})); }, "[2] and [3] do not broadcast"},
      {[&] { matrix + Zeros({2}); },
       "Add(float32[2, 3], float32[2]): shapes [2, 3] and [2] do not"},
      {[&] { Mul(matrix, Number(1)); }, "float32 and float64 do not mix"},
      {[&] { Exp(Zeros({1}, DType::kFloat16)); }, "got float16, expected float32 or float64"},
      {[&] { Ids({1}) * 0.5; }, "0.5 cannot be combined with int64[1]"},
      {[&] { Relu(Value()); }, "Relu(absent): input 0 is absent"},
      {[&] { Relu(Tensor::Outline(DType::kFloat32, {2})); }, "has a shape but no elements"},
      {[&] { AddN({}); }, "got 0 inputs, expected at least 1"},
      {[&] { AddN({matrix, Zeros({3})}); }, "the shapes differ: [2, 3] and [3]"},
      {[&] { Select(matrix, matrix, matrix); }, "the condition must be bool"},
      {[&] { Sum(matrix, {2}); }, "there is no axis 2 in rank 2"},
      {[&] { Mean(matrix, {1, -1}); }, "axis -1 is given twice"},
      {[&] { Reshape(matrix, {4, -1}); }, "6 elements do not make shape [4, -1]"},
      {[&] { Reshape(matrix, {-1, -1}); }, "more than one -1"},
      {[&] { Reshape(matrix, {-2, -3}); }, "negative dimension"},
      {[&] { Reshape(matrix, {kHuge, kHuge}); }, "overflows"},
      {[&] { Zeros({kHuge, 1, 0}) + Zeros({kHuge, 0}); }, "overflows"},
      {[&] { Transpose(matrix, {1, 1}); }, "perm names axis 1 twice"},
      {[&] { Concat({matrix, Zeros({1, 2})}, 0); }, "dimensions off the axis differ: 3 and 2"},
      {[&] { Split(matrix, 1, 2); }, "3 does not split into 2 equal parts"},
      {[&] { Split(matrix, 1, 0); }, "num_split is 0"},
      {[&] { Slice(matrix, {0, 2}, {1, 2}); }, "reach outside axis 1"},
      {[&] { Slice(matrix, {3, 0}, {-1, -1}); }, "reach outside axis 0"},
      {[&] { Gather(matrix, Ids({0, 2})); }, "index 2 is out of range for 2 rows"},
      {[&] { Gather(matrix, Ids({-1})); }, "index -1 is out of range"},
      {[&] { Gather(matrix, matrix); }, "got float32, expected int32 or int64"},
      {[&] { Gather(Number(1), Ids({0})); }, "a scalar has no rows"},
      {[&] { UnsortedSegmentSum(matrix, Ids({0, 3}), 3); }, "index 3 is out of range for 3 rows"},
      {[&] { UnsortedSegmentSum(matrix, Ids({0}), 3); }, "differ: [2, 3] and [1, 3]"},
      {[&] { ValuesOf(matrix); }, "expected slices"},
      {[&] { ToDense(IndexedSlices{Ids({0}), Floats({1})}); }, "need a dense_shape"},
      {[&] { ToDense(IndexedSlices{Ids({2}), Floats({1}), Shape{2}}); }, "index 2 is not a row"},
      {[&] { ToDense(IndexedSlices{Ids({0}), Floats({1, 2}), Shape{2}}); }, "are not 1 rows"},
      {[&] { Softmax(Number(1)); }, "a scalar has no last axis"},
      {[&] { SparseSoftmaxCrossEntropyWithLogits(matrix, Ids({0, 3})); },
       "label 3, in row 1, is not one of 3 classes"},
      {[&] { SigmoidCrossEntropyWithLogits(Zeros({2, 1}), Zeros({2})); }, "[2, 1] and [2]"},
      {[&] { Conv2D(images, Zeros({1, 1, 3, 1}), {1, 1}, kSame); }, "filter differ: 2 and 3"},
      {[&] { Conv2D(images, Zeros({1, 1, 2, 1}), {0, 1}, kSame); }, "strides is [0, 1]"},
      {[&] { MaxPool(images, {5, 1}, {1, 1}, kValid); }, "a window of 5 does not fit in 4"},
      {[&] { matrix.item(); }, "expected one element, but this value is float32[2, 3]"},
  };
  for (const auto& c : kCases) EXPECT_TRUE(Throws(c.misuse, {c.message}));
}

// Few of these calls make sense. Each must give a result or an Error, and never crash.
TEST(OpsTest, AnyOpSurvivesAnyInputs) {
  const Values samples = {Zeros({}),
                          Zeros({2, 2}),
                          Zeros({2, 0}),
                          Zeros({1, 2, 2, 1}),
                          Zeros({0, 2, 1, 0}),
                          Ids({1, 0}),
                          Index(0),
                          Zeros({}, DType::kBool),
                          IndexedSlices{Ids({1}), Tensor::Of<float>({1, 2}, {1, 2}), Shape{2, 2}}};
  const Attributes attributes = {{"axis", 0},
                                 {"axes", Ints{0}},
                                 {"keep_dims", false},
                                 {"num_split", 2},
                                 {"shape", Ints{-1}},
                                 {"perm", Ints{1, 0}},
                                 {"begin", Ints{0, 0}},
                                 {"size", Ints{-1, -1}},
                                 {"num_segments", 2},
                                 {"strides", Ints{1, 2}},
                                 {"ksize", Ints{3, 1}},
                                 {"padding", "SAME"},
                                 {"transpose_a", true},
                                 {"transpose_b", false},
                                 {"adj_x", false},
                                 {"adj_y", true},
                                 {"approximate", true},
                                 {"sparse", false},
                                 {"k", 1},
                                 {"rate", 0.5},
                                 {"to", DType::kFloat16}};
  std::vector<Values> input_lists = {{}};
  for (size_t i = 0; input_lists[i].size() < 3; ++i) {
    for (const Value& sample : samples) {
      input_lists.push_back(input_lists[i]);
      input_lists.back().push_back(sample);
    }
  }
  int succeeded = 0;
  for (const std::string& op : RegisteredOps()) {
    EagerContext context;
    Operation blank(context, op);
    for (const AttributeDefinition& taken : FindOp(op).attributes) {
      if (const Attribute* value = attributes.Find(taken.name))
        blank.SetAttribute(taken.name, *value);
    }
    for (const Values& inputs : input_lists) {
      const absl::Status status = Try([&] { Operation(blank).AddInputList(inputs).Execute(); });
      succeeded += status.ok();
      ASSERT_TRUE(status.ok() || Fails(status, kInvalid, {op + "("}) ||
                  Fails(status, kInvalid, {"ToDense("}))
          << status;
    }
  }
  EXPECT_GT(succeeded, 500);
}

TEST(OpsTest, Float32FunctionsKeepTheirLimitsInLongVectors) {
  const float inputs[] = {-kInfinity, -1000, -100, -3, -1e-6F, 0, 0.5, 20, 1000, kInfinity, kNan};
  const struct {
    const char* name;
    Value (*op)(const Value&);
    double (*exact)(double);
  } kCases[] = {
      {"Exp", Exp, [](double x) { return std::exp(x); }},
      {"Tanh", Tanh, [](double x) { return std::tanh(x); }},
      {"Erf", Erf, [](double x) { return std::erf(x); }},
      {"Sigmoid", Sigmoid, [](double x) { return 1 / (1 + std::exp(-x)); }},
      {"Softplus", Softplus, [](double x) { return x > 100 ? x : std::log1p(std::exp(x)); }},
      {"Relu", Relu, [](double x) { return x < 0 ? 0 : x; }},
  };
  for (const auto& c : kCases) {
    for (const float x : inputs) {
      const auto expected = static_cast<float>(c.exact(x));
      EXPECT_THAT(Elements(c.op(Tensor::Full(DType::kFloat32, {67}, x))),
                  testing::Each(testing::NanSensitiveDoubleNear(
                      expected, std::isfinite(expected) ? 1e-6 * std::abs(expected) + 1e-37 : 0)))
          << c.name << " of " << x;
    }
  }
}

// The program that gives the gradient of `program` for its first input.
Program Slope(const Program& program) {
  return
      [=](Context& context, ValueSpan x) { return Values{WithGradients(program)(context, x)[1]}; };
}

TEST(OpsTest, AZerothPowerIsFlatEverywhere) {
  const Program slope = Slope([](Context&, ValueSpan x) { return Values{Pow(x[0], x[1])}; });
  EXPECT_THAT(Elements(RunEagerly(slope, {Floats({0, 1e-42F, -2, 0}), Floats({0, 0, 0, 1})})[0]),
              ElementsAre(0, 0, 0, 1));
  EXPECT_EQ(RunEagerly(Slope(slope), {Number(0), Number(1)})[0].item(), 0);
  EXPECT_EQ(RunEagerly(WithGradients(slope), {Number(4), Number(0)})[2].item(), 0.25);
}

TEST(OpsTest, GeluIsStraightFarFromZero) {
  for (const bool approximate : {false, true}) {
    const Program slope =
        Slope([=](Context&, ValueSpan x) { return Values{Gelu(x[0], approximate)}; });
    const Tensor far = Floats({-3e38F, -1e20F, 1e13F, 1e20F});
    EXPECT_THAT(Elements(RunEagerly(slope, {far})[0]), ElementsAre(0, 0, 1, 1));
    EXPECT_THAT(Elements(RunEagerly(Slope(slope), {far})[0]), testing::Each(0));
    EXPECT_TRUE(std::isnan(RunEagerly(slope, {Floats({kNan})})[0].item()));
  }
}

TEST(OpsTest, MaximaDoNotHideNan) {
  const Value x = Floats({1, kNan, 2, 0});
  EXPECT_TRUE(std::isnan(Max(x).item()));
  EXPECT_TRUE(
      std::isnan(MaxPool(Reshape(x, {1, 2, 2, 1}), {2, 2}, {2, 2}, Padding::kValid).item()));
  EXPECT_TRUE(std::isnan(Elements(Maximum(Floats({5}), x))[1]));
  EXPECT_TRUE(std::isnan(Elements(Minimum(x, Floats({5})))[1]));
}

TEST(OpsTest, LongFloat32SumsLoseNothing) {
  const Value ones = Tensor::Full(DType::kFloat32, {(1 << 24) + 6}, 1);
  EXPECT_EQ(Sum(ones).item(), (1 << 24) + 6);
}

TEST(OpsTest, IntegersWrapAround) {
  const Value largest = Tensor::Scalar(std::numeric_limits<int32_t>::max());
  EXPECT_EQ((largest + 1).item(), std::numeric_limits<int32_t>::min());
}

TEST(OpsTest, SlicesComeApartInOrderWithRepeatsSummed) {
  const Value slices = IndexedSlices{Ids({3, 0, 3}), Floats({1, 2, 4}), Shape{4}};
  EXPECT_THAT(Elements(IndicesOf(slices)), ElementsAre(0, 3));
  EXPECT_THAT(Elements(ValuesOf(slices)), ElementsAre(2, 5));
  EXPECT_THAT(Elements(slices + 1), ElementsAre(3, 1, 1, 6));
  EXPECT_EQ(Dimension(slices, 0).item(), 4);
}

// A batch this large is convolved in several blocks, which end in the middle of an image.
TEST(OpsTest, ConvolvingABatchEqualsConvolvingEachImage) {
  const Program convolve = WithGradients([](Context&, ValueSpan x) -> Values {
    return {Square(Conv2D(x[0], x[1], {1, 1}, Padding::kSame))};
  });
  const Tensor images = Scrambled({9, 7, 9, 16});
  const Tensor filter = Scrambled({3, 3, 16, 2});
  const Values whole = RunEagerly(convolve, {images, filter});
  Values parts[3];
  for (int64_t i = 0; i < images.shape()[0]; ++i) {
    const Values one = RunEagerly(convolve, {images.Rows(i, i + 1), filter});
    for (size_t k = 0; k < one.size(); ++k) parts[k].push_back(one[k]);
  }
  EXPECT_EQ(Elements(whole[0]), Elements(Concat(parts[0], 0)));
  EXPECT_EQ(Elements(whole[1]), Elements(Concat(parts[1], 0)));
  EXPECT_EQ(Elements(whole[2]), Elements(AddN(parts[2])));
}

class TrainingTest : public testing::Test {
 protected:
  Value Loss(const Weights& w, const Value& ids) const {
    const Value x = embedding_(w, ids);
    const Value logits = output_(w, cell_(w, x, cell_(w, x, ZerosLike(x))));
    return Mean(SparseSoftmaxCrossEntropyWithLogits(logits, ids));
  }

  absl::StatusOr<LossAndGradients> Eagerly(const Tensor& ids) const {
    return ValueAndGradients(weights_, [&](const Weights& w) { return Loss(w, ids); });
  }

  const Embedding embedding_{"words", 4, 3};
  const GruCell cell_{"cell", 3, 3};
  const Dense output_{"output", 3, 4};
  NamedTensors weights_ =
      InitialWeights(7, embedding_, cell_, output_, Convolution{"unused", 1, 1});
};

TEST_F(TrainingTest, DescendingTheGradientsFitsTheData) {
  const Tensor ids = Ids({0, 1, 2, 3});
  for (int step = 0; step < 300; ++step) {
    for (const auto& [name, gradient] : Must(Eagerly(ids)).gradients) {
      weights_[name] = (weights_[name] - AsValue(gradient)).tensor();
    }
  }
  const Tensor loss = Must(Evaluate(weights_, [&](const Weights& w) { return Loss(w, ids); }));
  EXPECT_LT(loss.item(), 0.02);
}

TEST_F(TrainingTest, TracedLossGivesWhatEagerDoesForAnyBatchSize) {
  const TracedLoss traced = Must(
      TracedLoss::Create(TypesOf(weights_), {{DType::kInt64, {kUnknownDim}}},
                         [&](const Weights& w, ValueSpan inputs) { return Loss(w, inputs[0]); }));
  for (const Tensor& ids : {Ids({2}), Ids({0, 3, 3})}) {
    const LossAndGradients expected = Must(Eagerly(ids));
    const LossAndGradients actual = Must(traced.ValueAndGradients(weights_, {ids}));
    EXPECT_EQ(actual.loss, expected.loss);
    EXPECT_EQ(actual.gradients.size(), weights_.size() - 2) << "the unused layer has none";
    EXPECT_TRUE(std::holds_alternative<IndexedSlices>(actual.gradients.at("words")));
    for (const auto& [name, gradient] : expected.gradients) {
      EXPECT_EQ(Elements(AsValue(actual.gradients.at(name))), Elements(AsValue(gradient))) << name;
    }
  }
  EXPECT_TRUE(Fails(traced.ValueAndGradients(weights_, {Floats({1})}), kInvalid,
                    {"input 0 is float32[1], but was traced as int64[?]"}));
  EXPECT_TRUE(Fails(traced.ValueAndGradients({}, {Ids({1})}), kInvalid, {"there is no weight"}));
}

TEST_F(TrainingTest, MistakesComeBackAsStatuses) {
  const auto run = [&](const auto& loss) { return ValueAndGradients(weights_, loss); };
  EXPECT_TRUE(Fails(run([&](const Weights& w) { return output_(w, Zeros({2, 5})); }), kInvalid,
                    {"layer \"output\"", "float32[2, 5], float32[3, 4]"}));
  EXPECT_TRUE(Fails(run([](const Weights& w) { return w["wrods"]; }), kInvalid, {"\"wrods\""}));
  EXPECT_TRUE(Fails(run([](const Weights& w) { return w["words"]; }), kInvalid,
                    {"the loss is float32[4, 3], expected a float scalar"}));
  EXPECT_TRUE(Throws([&] { InitialWeights(1, output_, output_); }, {"two layers", "output/bias"}));
  EXPECT_TRUE(Throws([] { Dense{"d", -1, 2}.Initialize(0); }, {"layer \"d\"", "negative"}));
}

TEST_F(TrainingTest, ALossThatReachesNoWeightIsAnError) {
  using Formula = std::function<Value(const Weights&)>;
  const std::pair<const char*, Formula> kCases[] = {
      {"reads the tensors", [&](const Weights&) { return Sum(weights_.at("words")); }},
      {"has weights of its own",
       [&](const Weights& w) { return Loss(Weights(w.context(), weights_), Ids({1})); }},
      {"stops the gradient", [](const Weights& w) { return StopGradient(Sum(w["words"])); }},
      {"only compares",
       [](const Weights& w) { return Mean(Cast(w["words"] > 0, DType::kFloat32)); }},
  };
  for (const auto& [name, formula] : kCases) {
    SCOPED_TRACE(name);
    const TracedLoss::Loss loss = [&](const Weights& w, ValueSpan) { return formula(w); };
    for (const absl::Status& status : {ValueAndGradients(weights_, formula).status(),
                                       TracedLoss::Create(TypesOf(weights_), {}, loss).status()}) {
      EXPECT_TRUE(Fails(status, kInvalid, {"none of the weights", "that the callback is given"}));
    }
  }
}

TEST_F(TrainingTest, AGradientOfZeroIsNoError) {
  const LossAndGradients result =
      Must(ValueAndGradients(weights_, [](const Weights& w) { return 0 * Sum(w["output/bias"]); }));
  EXPECT_THAT(Elements(AsValue(result.gradients.at("output/bias"))), ElementsAre(0, 0, 0, 0));
}

TEST(LayersTest, InitialWeightsDependOnTheSeedAndTheName) {
  const auto kernel = [](const std::string& name, uint64_t seed) {
    return Dense{name, 2, 2}.Initialize(seed).at(name + "/kernel").ToDoubles();
  };
  EXPECT_EQ(kernel("a", 1), kernel("a", 1));
  EXPECT_NE(kernel("a", 1), kernel("a", 2));
  EXPECT_NE(kernel("a", 1), kernel("b", 1));
}

}  // namespace
}  // namespace gradpool::autodiff
