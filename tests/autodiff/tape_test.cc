// Tapes, contexts, operations and the registry.
#include <memory>
#include <thread>

#include "tests/autodiff/support.h"

namespace gradpool::autodiff {
namespace {

using absl::StatusCode;

using Formula = std::function<Values(Context&, const GradientRequest&)>;

class FormulaGradient : public GradientFunction {
 public:
  explicit FormulaGradient(Formula formula) : formula_(std::move(formula)) {}
  Values Compute(Context& context, const GradientRequest& request) const override {
    return formula_(context, request);
  }

 private:
  Formula formula_;
};

// Registers an op that cubes its first input. Nothing can be unregistered, so each has a new name.
std::string RegisterCube(const std::function<Formula(const OpCall&)>& gradient = {}) {
  std::string name = "TestCube" + std::to_string(RegisteredOps().size());
  Must(RegisterOp({.name = name,
                   .infer = [](const OpCall& call) -> Types {
                     if (call.inputs.empty() || call.inputs[0].dtype() != DType::kFloat64) {
                       throw Error(absl::InvalidArgumentError("expected float64"));
                     }
                     return {{DType::kFloat64, call.inputs[0].shape()}};
                   },
                   .kernel =
                       [](const OpCall& call, absl::Span<Tensor> outputs) {
                         std::ranges::transform(call.inputs[0].tensor().values<double>(),
                                                outputs[0].mutable_values<double>().begin(),
                                                [](double x) { return x * x * x; });
                       }}));
  if (!gradient) return name;
  Must(RegisterGradient(name, [=](const OpCall& call, ValueSpan /*outputs*/) {
    return std::make_unique<FormulaGradient>(gradient(call));
  }));
  return name;
}

Value Execute(const std::string& op, const Value& x) {
  return Operation(x.context(), op).AddInput(x).Execute()[0];
}

class TapeTest : public testing::Test {
 protected:
  EagerContext context_;
  Tape tape_{context_};
  const Value x_ = tape_.Watch(Number(3));
};

TEST_F(TapeTest, GivesAbsentForWhatNoGradientReaches) {
  const Value unused = tape_.Watch(Number(1));
  const Value stopped = tape_.Watch(Number(2));
  const Value unwatched = context_.Import(Number(4));
  const Values gradients =
      tape_.Gradients(x_ * StopGradient(stopped) * unwatched, {x_, unused, stopped, unwatched});
  EXPECT_EQ(gradients[0].item(), 8);
  EXPECT_FALSE(gradients[1] || gradients[2] || gradients[3]);
}

TEST_F(TapeTest, SourcesCanBeIntermediateOrRepeated) {
  const Value square = x_ * x_;
  const Values gradients = tape_.Gradients(5 * square, {square, x_, x_});
  EXPECT_EQ(gradients[0].item(), 5);
  EXPECT_EQ(gradients[1].item(), 30);
  EXPECT_EQ(gradients[2].item(), 30);
}

TEST_F(TapeTest, AddsTheUpstreamGradientsOfSeveralTargets) {
  const Values targets = {2 * x_, x_ * x_, Exp(x_)};
  EXPECT_TRUE(Throws([&] { tape_.Gradients(context_, {targets[0]}, {x_}, {Numbers({1, 2})}); },
                     {"the upstream gradient is float64[2], but its target is float64[]"}));
  EXPECT_EQ(tape_.Gradients(context_, targets, {x_}, {Number(10), Number(1), Value()})[0].item(),
            26);
}

TEST_F(TapeTest, OnlyAPersistentTapeCanBeUsedTwice) {
  Tape persistent(context_, Tape::kPersistent);
  persistent.Watch(x_);
  const Value y = x_ * x_;
  EXPECT_EQ(persistent.Gradients(y, {x_})[0].item(), 6);
  EXPECT_EQ(persistent.Gradients(y * y, {x_})[0].item(), 108);
  EXPECT_EQ(tape_.Gradients(y, {x_})[0].item(), 6);
  EXPECT_TRUE(
      Throws([&] { tape_.Gradients(y, {x_}); }, {"kPersistent"}, StatusCode::kFailedPrecondition));
}

TEST(PersistentTapeTest, DifferentiatesThroughTheGradientsThatItGave) {
  const Program program = [](Context& context, ValueSpan x) {
    Tape tape(context, Tape::kPersistent);
    tape.Watch(x[0]);
    const Value y = While(
        context, [](ValueSpan v) { return v[0] < 2; },
        [&](ValueSpan v) { return Values{v[0] + 1, v[1] * x[0]}; }, {Index(0), x[0]})[1];
    const Value slope = tape.Gradients(y, x)[0];
    return Values{tape.Gradients(y + slope * slope, x)[0], tape.Gradients(slope, x)[0],
                  tape.Gradients(y, x)[0], tape.Gradients(y, {slope})[0]};
  };
  for (const auto run : {RunEagerly, RunTraced}) {
    const Values results = run(program, {Number(2)});
    EXPECT_EQ(results[0].item(), 12 + 2 * 12 * 12);
    EXPECT_EQ(results[1].item(), 12);
    EXPECT_EQ(results[2].item(), 12);
    EXPECT_FALSE(results[3]) << "the slope came after y";
  }
}

TEST_F(TapeTest, NestedTapesGiveHigherDerivatives) {
  Tape middle(context_);
  Tape inner(context_);
  middle.Watch(x_);
  inner.Watch(x_);
  const Value first = inner.Gradients(Square(Square(x_)), {x_})[0];
  const Value second = middle.Gradients(first, {x_})[0];
  EXPECT_EQ(first.item(), 108);
  EXPECT_EQ(second.item(), 108);
  EXPECT_EQ(tape_.Gradients(second, {x_})[0].item(), 72);
}

TEST_F(TapeTest, FreesWhatItHoldsOnTheWayBack) {
  auto memory = std::make_shared<double>(2);
  const std::weak_ptr<double> factor = memory;
  bool freed_on_the_way = false;
  const std::string probe = RegisterCube([&](const OpCall&) -> Formula {
    return [&](Context&, const GradientRequest& request) -> Values {
      freed_on_the_way = factor.expired();
      return {request.upstream[0]};
    };
  });
  const Value y = Execute(probe, x_) * Tensor::Borrow(DType::kFloat64, {}, memory.get(), memory);
  memory.reset();
  EXPECT_FALSE(factor.expired()) << "the gradient of the product needs it";
  tape_.Gradients(y, {x_});
  EXPECT_TRUE(freed_on_the_way);
}

TEST_F(TapeTest, DoesNotHoldElementsThatNoGradientReads) {
  auto memory = std::make_shared<Doubles>(1000);
  const std::weak_ptr<Doubles> term = memory;
  const Value y = x_ + Tensor::Borrow(DType::kFloat64, {1000}, memory->data(), memory);
  memory.reset();
  EXPECT_TRUE(term.expired());
  EXPECT_EQ(tape_.Gradients(y, {x_})[0].item(), 1000);
}

TEST_F(TapeTest, AChainOfAMillionOpsFitsTheStack) {
  Tape abandoned(context_);
  abandoned.Watch(x_);
  Value y = x_;
  for (int i = 0; i < 1'000'000; ++i) y = y + x_;
  EXPECT_EQ(tape_.Gradients(y, {x_})[0].item(), 1'000'001);
}

TEST_F(TapeTest, ManyGathersGiveOneSparseGradientOfBoundedSize) {
  const Value table = tape_.Watch(Numbers({0, 0, 0}));
  Values rows;
  for (int i = 0; i < 1000; ++i) rows.push_back(Gather(table, Index(i % 2 * 2)));
  const Value gradient = tape_.Gradients(AddN(rows), {table})[0];
  EXPECT_LE(gradient.slices().indices.size(), 6);
  EXPECT_THAT(Elements(gradient), ElementsAre(500, 0, 500));
}

TEST_F(TapeTest, SlicesCanBeTheUpstreamGradient) {
  const Value v = tape_.Watch(Numbers({1, 2}));
  const Value w = tape_.Watch(Numbers({1, 2}));
  const Value slices = IndexedSlices{Ids({1}), Numbers({5}), Shape{2}};
  const Values gradients =
      tape_.Gradients(context_, {Identity(v), w * x_}, {v, w, x_}, {slices, slices});
  EXPECT_TRUE(gradients[0].is_sparse());
  EXPECT_THAT(gradients[1].tensor().ToDoubles(), ElementsAre(0, 15));
  EXPECT_EQ(gradients[2].item(), 10);
}

TEST_F(TapeTest, SixteenBitWeightsGetGradientsThroughCasts) {
  const Value half = tape_.Watch(Tensor::Full(DType::kBFloat16, {}, 4));
  const Value y = Cast(half, DType::kFloat64) * Cast(half, DType::kFloat64);
  const Value gradient = tape_.Gradients(y, {half})[0];
  EXPECT_EQ(gradient.dtype(), DType::kBFloat16);
  EXPECT_EQ(gradient.item(), 8);
}

TEST_F(TapeTest, CanBeDifferentiatedInATracingContext) {
  const Value table = tape_.Watch(Tensor::Full(DType::kFloat64, {100}, 2));
  const Value y = Sum(Gather(table, Ids({7, 7})) * Square(x_));
  TracingContext tracing;
  const Values symbolic =
      tape_.Gradients(tracing, {y}, {x_, table}, {tracing.Placeholder("dy", NumberType())});
  ASSERT_TRUE(symbolic[0].is_symbolic());
  const Values gradients = Fetch(tracing, symbolic, {{"dy", Number(10)}});
  EXPECT_EQ(gradients[0].item(), 240);
  EXPECT_EQ(Elements(gradients[1])[7], 180);
}

TEST(ContextTest, ATapeCanBeDifferentiatedAfterItsContextHasEnded) {
  auto first = std::make_unique<EagerContext>();
  Tape tape(*first);
  const Value x = tape.Watch(Number(3));
  const Value y = x * x;
  first.reset();
  EagerContext second;
  EXPECT_TRUE(Throws([&] { tape.Gradients(y, {x}); }, {"the context of this tape has ended"}));
  const Value gradient = tape.Gradients(second, {y}, {x})[0];
  EXPECT_EQ(&gradient.context(), &second);
  EXPECT_EQ(gradient.item(), 6);
}

TEST_F(TapeTest, ValuesOfOtherContextsAreRefusedRatherThanMissed) {
  EagerContext other;
  TracingContext tracing;
  const Value foreign = other.Import(Number(2));
  const Value symbolic = tracing.Placeholder("p", NumberType());
  EXPECT_TRUE(Throws([&] { foreign* x_; }, {"Mul", "different contexts"}));
  EXPECT_TRUE(Throws([&] { tape_.Watch(foreign); }, {"its own context"}));
  EXPECT_TRUE(Throws([&] { context_.Import(symbolic); }, {"is being traced"}));
  EXPECT_TRUE(Throws([&] { symbolic.tensor(); }, {"no elements until its graph runs"}));
  EXPECT_TRUE(Throws([&] { TracingContext().Import(symbolic); }, {"another trace"}));
  EXPECT_EQ(tape_.Gradients(context_.Import(foreign) * x_, {x_})[0].item(), 2);
}

TEST(ContextTest, ThreadsWithContextsOfTheirOwnShareConstantsAndFunctions) {
  const Value constant = Number(2);
  const Function square =
      Trace("square", {NumberType()}, [](Context&, ValueSpan x) { return Values{x[0] * x[0]}; });
  const Program program = WithGradients(
      [&](Context& context, ValueSpan x) { return Call(context, square, {x[0] * constant}); });
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int i = 0; i < 200; ++i) EXPECT_EQ(RunEagerly(program, {Number(i)})[1].item(), 8 * i);
    });
  }
}

TEST(RegistryTest, AUsersOpAndGradientWorkEagerlyAndTracedToSecondOrder) {
  const std::string cube = RegisterCube([](const OpCall& call) -> Formula {
    return [x = call.inputs[0]](Context& context, const GradientRequest& request) -> Values {
      return {request.upstream[0] * 3 * Square(context.Import(x))};
    };
  });
  const Program first =
      WithGradients([&](Context&, ValueSpan x) { return Values{Execute(cube, x[0])}; });
  const Program second =
      WithGradients([&](Context& context, ValueSpan x) { return Values{first(context, x)[1]}; });
  for (const auto run : {RunEagerly, RunTraced}) {
    EXPECT_EQ(run(first, {Number(2)})[0].item(), 8);
    EXPECT_EQ(run(first, {Number(2)})[1].item(), 12);
    EXPECT_EQ(run(second, {Number(5)})[1].item(), 30);
    EXPECT_TRUE(Throws([&] { run(first, {Index(1)}); }, {cube + "(int64[]): expected float64"}));
  }
}

TEST(RegistryTest, RefusesANameTwiceAndNamesTheOp) {
  const std::string cube = RegisterCube();
  const GradientFactory none = [](const OpCall&, ValueSpan) { return nullptr; };
  const auto define = [](const std::string& name) {
    return RegisterOp({name, [](const OpCall&) { return Types(); }, [](const OpCall&, auto) {}});
  };
  Must(RegisterGradient(cube, none));
  EXPECT_TRUE(Fails(RegisterGradient(cube, none), StatusCode::kAlreadyExists, {cube}));
  EXPECT_TRUE(Fails(RegisterGradient("Add", none), StatusCode::kAlreadyExists, {"\"Add\""}));
  EXPECT_TRUE(Fails(RegisterGradient("Ad", none), StatusCode::kNotFound, {"\"Ad\""}));
  EXPECT_TRUE(Fails(define(cube), StatusCode::kAlreadyExists, {cube}));
  EXPECT_TRUE(Fails(define("Add"), StatusCode::kAlreadyExists, {"\"Add\""}));
  EXPECT_TRUE(Fails(define("a:b"), kInvalid, {"\"a:b\""}));
  EXPECT_TRUE(Fails(RegisterOp({"TestEmpty"}), kInvalid, {"needs an infer function"}));
}

TEST(RegistryTest, AnOpWithNoGradientIsAnErrorOnlyIfItIsOnTheWay) {
  const std::string cube = RegisterCube();
  EagerContext context;
  Tape tape(context, Tape::kPersistent);
  const Value x = tape.Watch(Number(2));
  const Value w = tape.Watch(Number(5));
  const Value y = Execute(cube, x) * w;
  EXPECT_EQ(tape.Gradients(y, {w})[0].item(), 8);
  EXPECT_TRUE(
      Throws([&] { tape.Gradients(y, {x}); }, {cube, "no gradient"}, StatusCode::kNotFound));
}

TEST(RegistryTest, AGradientOfTheWrongCountOrShapeIsAnError) {
  const auto differentiate = [](const Values& gradients) {
    const std::string cube = RegisterCube([=](const OpCall&) -> Formula {
      return [=](Context&, const GradientRequest&) { return gradients; };
    });
    RunEagerly(WithGradients([&](Context&, ValueSpan x) { return Values{Execute(cube, x[0])}; }),
               {Number(1)});
  };
  EXPECT_TRUE(Throws([&] { differentiate({}); }, {"TestCube", "gave 0 values for 1 inputs"}));
  EXPECT_TRUE(Throws([&] { differentiate({Numbers({1, 2})}); },
                     {"TestCube", "gave float64[2] for input 0, which is float64[]"}));
}

TEST(OperationTest, RunsOnlyOnTheCpuAndForgetsEverythingAtReset) {
  EagerContext context;
  Operation operation(context);
  EXPECT_TRUE(Throws([&] { operation.Execute(); }, {"call Reset"}));
  EXPECT_TRUE(Throws([&] { operation.Reset("Neg", "GPU:0"); }, {"\"Neg\"", "\"GPU:0\"", "CPU"}));
  EXPECT_TRUE(Throws([&] { operation.Reset("Nge"); }, {"\"Nge\""}, StatusCode::kNotFound));

  operation.Reset("Concat", "/device:CPU:0").AddInput(Numbers({1}));
  operation.AddInputList({Numbers({2}), Numbers({3})}).SetAttribute("axis", 0);
  EXPECT_THAT(Elements(operation.Execute()[0]), ElementsAre(1, 2, 3));

  operation.Reset("Concat", "CPU").AddInput(Numbers({1}));
  EXPECT_TRUE(Throws([&] { operation.Execute(); }, {"Concat(float64[1]): attribute \"axis\""}));
  operation.SetAttribute("axis", 0.0);
  EXPECT_TRUE(Throws([&] { operation.Execute(); }, {"is of kind float, expected int"}));
}

void ExpectEveryKindIntact(const Attributes& got) {
  EXPECT_EQ(got.Get<std::string>("string"), std::string("a\0\xff", 3));
  EXPECT_EQ(got.Get<int64_t>("int"), -(int64_t{1} << 60));
  EXPECT_EQ(got.Get<double>("float"), 0.1);
  EXPECT_TRUE(got.Get<bool>("bool"));
  EXPECT_EQ(got.Get<DType>("type"), DType::kBFloat16);
  EXPECT_EQ(ToString(got.Get<PartialShape>("shape")), "[2, ?]");
  EXPECT_FALSE(got.Get<PartialShape>("unknown rank").has_rank());
  EXPECT_EQ(got.Get<Function>("function").parameters(), Types{NumberType()});
  EXPECT_EQ(got.Get<Function>("function name").name(), "elsewhere");
  EXPECT_THAT(got.Get<Tensor>("tensor").ToDoubles(), ElementsAre(1, 2));
  EXPECT_THAT(got.Get<std::vector<std::string>>("strings"), ElementsAre("x", ""));
  EXPECT_THAT(got.Get<Ints>("ints"), ElementsAre(1, -2));
  EXPECT_TRUE(got.Get<Ints>("no ints").empty());
  EXPECT_THAT(got.Get<Doubles>("floats"), ElementsAre(0.5, -1));
  EXPECT_EQ(got.Get<std::vector<bool>>("bools"), (std::vector{true, false}));
  EXPECT_THAT(got.Get<std::vector<DType>>("types"), ElementsAre(DType::kBool, DType::kInt32));
  EXPECT_EQ(got.Get<std::vector<PartialShape>>("shapes"),
            (std::vector<PartialShape>{PartialShape(), Shape{}}));
  EXPECT_EQ(got.Get<std::vector<Function>>("functions").at(0).results(), Types{NumberType()});
}

TEST(OperationTest, AttributesOfEveryKindReachTheGradientIntact) {
  std::vector<Attributes> seen;
  const std::string op = RegisterCube([&](const OpCall& call) -> Formula {
    return [&, attributes = call.attributes](Context&, const GradientRequest& request) -> Values {
      seen.push_back(attributes);
      return {request.upstream[0]};
    };
  });
  const Function f =
      Trace("f", {NumberType()}, [](Context&, ValueSpan x) { return Values{-x[0]}; });
  const Program program = [&](Context& context, ValueSpan x) {
    return Operation(context, op)
        .SetNodeName("y")
        .AddInput(x[0])
        .SetAttribute("string", std::string("a\0\xff", 3))
        .SetAttribute("int", -(int64_t{1} << 60))
        .SetAttribute("float", 0.1)
        .SetAttribute("bool", true)
        .SetAttribute("type", DType::kBFloat16)
        .SetAttribute("shape", PartialShape{2, kUnknownDim})
        .SetAttribute("unknown rank", PartialShape())
        .SetAttribute("function", f)
        .SetAttribute("function name", Function::Named("elsewhere"))
        .SetAttribute("tensor", Numbers({1, 2}))
        .SetAttribute("strings", std::vector<std::string>{"x", ""})
        .SetAttribute("ints", Ints{1, -2})
        .SetAttribute("no ints", Ints{})
        .SetAttribute("floats", Doubles{0.5, -1})
        .SetAttribute("bools", std::vector{true, false})
        .SetAttribute("types", std::vector{DType::kBool, DType::kInt32})
        .SetAttribute("shapes", std::vector<PartialShape>{PartialShape(), Shape{}})
        .SetAttribute("functions", std::vector{f})
        .Execute();
  };
  RunEagerly(WithGradients(program), {Number(1)});
  TracingContext traced;
  RunTracedIn(traced, WithGradients(program), {Number(1)});
  TracingContext loaded(Must(Graph::Parse(Must(traced.graph().Serialize()))));
  loaded.AddGradients(loaded.Find("y"), {loaded.Find("input")});

  ASSERT_EQ(seen.size(), 3);
  for (const Attributes& attributes : seen) ExpectEveryKindIntact(attributes);
}

}  // namespace
}  // namespace gradpool::autodiff
