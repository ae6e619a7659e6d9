// A transformer's ops at their edges, its layers, and nesting and listing layers.
#include "tests/autodiff/support.h"

namespace gradpool::autodiff {
namespace {

Value OnesOf(const Shape& shape, DType dtype = DType::kFloat32) {
  return Tensor::Full(dtype, shape, 1);
}

TEST(TransformerOpsTest, BadInputIsAnErrorThatNamesTheCause) {
  const Value x = OnesOf({2, 3, 4});
  const Value longer = OnesOf({2, 5, 4});
  const Value row = OnesOf({4});
  const std::pair<std::function<void()>, const char*> kCases[] = {
      {[&] { LayerNorm(x, row, OnesOf({3})); }, "the widths differ: 4 and 3"},
      {[&] { RmsNorm(x, row, -1); }, "epsilon is -1"},
      {[&] { RmsNorm(OnesOf({}), row); }, "a scalar has no last axis"},
      {[&] { Attention(x, x, x, {.heads = 3}); }, "queries, 4, does not split into 3 heads"},
      {[&] { Attention(x, x, x, {.heads = 0}); }, "heads is 0"},
      {[&] { Attention(row, x, x); }, "the queries have rank 1"},
      {[&] { Attention(x, x, longer); }, "numbers of keys and of values differ: 3 and 5"},
      {[&] { Attention(x, OnesOf({2, 3, 2}), x); }, "the queries and the keys differ: 4 and 2"},
      {[&] { Attention(OnesOf({1, 3, 4}), x, x); }, "the batches differ: [1] and [2]"},
      {[&] { Attention(x, longer, longer, {.causal = true}); }, "as many queries as keys"},
      {[&] { Attention(x, x, x, {.mask = OnesOf({3, 3})}); }, "the mask must be bool"},
      {[&] { Attention(x, x, x, {.mask = OnesOf({2, 1, 3, 3}, DType::kBool)}); },
       "the mask must broadcast to [2, 3, 3]"},
      {[&] { Attention(x, x, x, {.scale = std::nan("")}); }, "the scale must be finite"},
      {[&] { Linear(x, OnesOf({3, 2})); }, "the inner dimensions differ: 4 and 3"},
      {[&] { Linear(x, OnesOf({4, 2}), row); }, "outputs and of biases differ: 2 and 4"},
      {[&] { ArgMax(OnesOf({2, 0})); }, "axis -1 is empty"},
      {[&] { TopK(x, 5); }, "k is 5"},
      {[&] { TakeAlong(row, Ids({4})); }, "index 4 is out of range for 4 columns"},
      {[&] { TakeAlong(x, Ids({0})); }, "the axes before the last differ"},
  };
  for (const auto& [misuse, message] : kCases) EXPECT_TRUE(Throws(misuse, {message}));
}

TEST(TransformerOpsTest, EmptyInputsGiveZeros) {
  const Program attend = WithGradients(
      [](Context&, ValueSpan x) { return Values{Attention(x[0], x[1], x[1], {.heads = 2})}; });
  const Tensor none = OnesOf({0, 2}).tensor(), one = OnesOf({1, 2}).tensor();
  const Values no_keys = RunEagerly(attend, {one, none});
  EXPECT_THAT(Elements(no_keys[0]), ElementsAre(0, 0));
  EXPECT_THAT(Elements(no_keys[1]), ElementsAre(0, 0));
  EXPECT_THAT(Elements(RunEagerly(attend, {none, one})[2]), ElementsAre(0, 0));

  const Program norm = [](Context&, ValueSpan x) { return Values{RmsNorm(x[0], x[1])}; };
  EXPECT_THAT(Elements(RunEagerly(WithGradients(norm), {none, one.Reshape({2})})[2]),
              ElementsAre(0, 0));
}

TEST(TransformerOpsTest, NanRanksHighestAndTheFirstOfEqualsWins) {
  EXPECT_EQ(ArgMax(Numbers({1, 3, 3})).item(), 1);
  const Tensor x = Numbers({2, std::nan(""), 5, 2, std::nan("")});
  EXPECT_EQ(ArgMax(x).item(), 1);
  EXPECT_THAT(Elements(TopK(x, 5).indices), ElementsAre(1, 4, 2, 0, 3));
}

// The user's Linear doubles its one input, and Dense must not notice.
void UseAnOpOfOnesOwnCalledLinear() {
  const OpDefinition own{
      "Linear", [](const OpCall& call) { return Types{call.inputs[0].type()}; },
      [](const OpCall& call, absl::Span<Tensor> out) { out[0] = (call.inputs[0] * 2).tensor(); }};
  Must(RegisterOp(own));
  EXPECT_EQ(RegisterOp(own).code(), absl::StatusCode::kAlreadyExists);
  EXPECT_THAT(RegisteredOps(), testing::IsSupersetOf({"Linear", "gradpool.Linear"}));

  TracingContext context;
  const Value x = Operation(context, "Linear").AddInput(OnesOf({1, 3})).Execute()[0];
  const Weights weights(context, NamedTensors{{"d/kernel", OnesOf({3, 1}).tensor()}});
  const std::string y = context.NameOf(Dense{"d", 3, 1, /*bias=*/false}(weights, x));
  const Graph graph = Must(Graph::Parse(Must(context.graph().Serialize())));
  EXPECT_EQ(AsValue(Must(graph.Run({}, {y}))[0]).item(), 6);
  std::_Exit(testing::Test::HasFailure() ? 1 : 0);
}

// In a process of its own, since no name is ever given back.
TEST(TransformerOpsTest, AUsersOpKeepsANameThatIsNowBuiltIn) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(UseAnOpOfOnesOwnCalledLinear(), testing::ExitedWithCode(0), "");
}

struct SmallModel {
  Embedding tokens{"tokens", 5, 8};
  PositionEmbedding positions{"positions", 6, 8};
  Stack<TransformerBlock> blocks{
      "blocks", 2, {.width = 8, .heads = 2, .causal = true, .dropout = 0.1}};
  RmsNormalization norm{"norm", 8};
  Dense output{"output", 8, 5};

  NamedTensors Initialize(uint64_t seed) const {
    return InitialWeights(seed, tokens, positions, blocks, norm, output);
  }
  Value operator()(const Weights& w, const Value& ids, Random* random,
                   const Value& mask = {}) const {
    return output(w, norm(w, blocks(w, positions(w, tokens(w, ids)), random, mask)));
  }
};

TEST(TransformerLayersTest, ATokenSeesNeitherLaterNorMaskedOnes) {
  const SmallModel model;
  const NamedTensors weights = InitialWeights(1, model);
  const auto logits_at = [&](int64_t position, const Tensor& ids, const Value& mask = {}) {
    const auto run = [&](const Weights& w) { return model(w, ids, nullptr, mask); };
    return Must(Evaluate(weights, run)).Rows(position, position + 1).ToDoubles();
  };
  EXPECT_EQ(logits_at(1, Ids({1, 2, 3})), logits_at(1, Ids({1, 2, 4})));
  EXPECT_NE(logits_at(2, Ids({1, 2, 3})), logits_at(2, Ids({1, 4, 3})));
  const Value mask = Tensor::Vector<bool>({true, false, true});
  EXPECT_EQ(logits_at(2, Ids({1, 2, 3}), mask), logits_at(2, Ids({1, 4, 3}), mask));
  const auto too_long = [&](const Weights& w) {
    return model(w, Ids({0, 0, 0, 0, 0, 0, 0}), nullptr);
  };
  EXPECT_TRUE(Fails(Evaluate(weights, too_long), kInvalid, {"layer \"positions\"", "for 6 rows"}));
}

TEST(TransformerLayersTest, TracedWithAnyBatchAndLengthItGivesWhatEagerDoes) {
  const SmallModel model;
  const NamedTensors weights = InitialWeights(1, model);
  const auto loss = [&](const Weights& w, ValueSpan inputs) {
    Random random(inputs[1]);
    return Mean(Square(model(w, inputs[0], &random)));
  };
  const TracedLoss traced = Must(TracedLoss::Create(
      TypesOf(weights), {{DType::kInt64, {kUnknownDim, kUnknownDim}}, {DType::kInt64, Shape{}}},
      loss));
  for (const Shape& shape : {Shape{1, 6}, Shape{3, 2}}) {
    const Tensor ids = Ids({0, 4, 2, 2, 1, 3}).Reshape(shape);
    const LossAndGradients eager = Must(
        ValueAndGradients(weights, [&](const Weights& w) { return loss(w, {ids, Index(7)}); }));
    const LossAndGradients actual = Must(traced.ValueAndGradients(weights, {ids, Index(7)}));
    EXPECT_EQ(actual.loss, eager.loss);
    EXPECT_NE(Must(traced.ValueAndGradients(weights, {ids, Index(8)})).loss, eager.loss);
    ASSERT_EQ(actual.gradients.size(), weights.size());
    for (const auto& [name, gradient] : eager.gradients) {
      EXPECT_EQ(Elements(AsValue(actual.gradients.at(name))), Elements(AsValue(gradient))) << name;
    }
  }
}

TEST(NestingTest, EachUseOfALayerHasWeightsOfItsOwn) {
  const Dense dense{"dense", 2, 2, /*bias=*/false};
  const Nested outer{"outer", Stack{"list", 2, dense}};
  const NamedTensors weights = InitialWeights(1, outer, std::vector{Nested{"a", dense}});
  EXPECT_THAT(weights,
              ElementsAre(testing::Key("a/dense/kernel"), testing::Key("outer/list/0/dense/kernel"),
                          testing::Key("outer/list/1/dense/kernel")));
  const Tensor& first = weights.at("outer/list/0/dense/kernel");
  const Tensor& second = weights.at("outer/list/1/dense/kernel");
  EXPECT_NE(first.ToDoubles(), second.ToDoubles());

  const auto run = [&](const Value& x) {
    return Evaluate(weights, [&](const Weights& w) { return outer(w, x); });
  };
  EXPECT_EQ(Must(run(OnesOf({1, 2}))).ToDoubles(),
            Elements(MatMul(MatMul(OnesOf({1, 2}), first), second)));
  EXPECT_TRUE(
      Fails(run(OnesOf({3})), kInvalid, {R"(layer "outer": layer "list/0": layer "dense")"}));
  EXPECT_TRUE(Fails(Evaluate(weights, [&](const Weights& w) { return w.Within("out")["x"]; }),
                    kInvalid, {"no weight begins with \"out/\""}));
}

}  // namespace
}  // namespace gradpool::autodiff
