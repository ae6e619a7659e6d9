// Graphs, functions and their stored form.
#include <google/protobuf/text_format.h>

#include <fstream>
#include <iterator>

#include "gradpool/v1/graph.pb.h"
#include "tests/autodiff/support.h"

namespace gradpool::autodiff {
namespace {

using testing::Pair;

// factor * x.
Function Scale(const std::string& name, double factor) {
  return Trace(name, {NumberType()}, [=](Context&, ValueSpan x) { return Values{factor * x[0]}; });
}

// The gradient that Scale(factor) has.
Function ScaleGradient(const std::string& name, double factor) {
  return Trace(name, {NumberType(), NumberType()},
               [=](Context&, ValueSpan x) { return Values{factor * x[1]}; });
}

Program Calling(const Function& function) {
  return [=](Context& context, ValueSpan x) { return Call(context, function, x); };
}

double RunForNumber(const Graph& graph, const NamedGradients& feeds, const std::string& fetch) {
  return AsValue(Must(graph.Run(feeds, {fetch}))[0]).item();
}

absl::StatusOr<Graph> ParseText(const std::string& text) {
  v1::Graph message;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString("format_version: 1 " + text, &message));
  return Graph::Parse(message.SerializeAsString());
}

TEST(GraphTest, NodesGetUniqueNames) {
  TracingContext context;
  const Value x = context.Placeholder("Neg_1", NumberType());
  EXPECT_EQ(context.NameOf(-x), "Neg");
  EXPECT_EQ(context.NameOf(-x), "Neg_2");
  EXPECT_EQ(context.NameOf(context.Placeholder("Neg", NumberType())), "Neg_3");
  EXPECT_EQ(context.NameOf(Split(Reshape(x, {1, 1}) + Numbers({1, 2}), 1, 2)[1]), "Split:1");
  EXPECT_TRUE(Throws([&] { context.Placeholder("a:0", NumberType()); }, {"node name \"a:0\""}));
}

TEST(GraphTest, RunComputesOnlyWhatTheFetchesNeedAndAnyOutputCanBeFed) {
  TracingContext context;
  const Value x = context.Placeholder("x", NumberType());
  const Value square = Square(x);
  const std::string sum = context.NameOf(square + context.Placeholder("y", NumberType()));
  EXPECT_EQ(RunForNumber(context.graph(), {{"x", Number(3)}}, "Square"), 9);
  EXPECT_EQ(RunForNumber(context.graph(), {{"Square:0", Number(5)}, {"y", Number(1)}}, sum), 6);
}

TEST(GraphTest, RunExplainsBadFeedsAndFetches) {
  TracingContext context;
  const Value x = context.Placeholder("x", {DType::kFloat64, {kUnknownDim}});
  context.NameOf(x + Numbers({1, 2}));
  const auto run = [&](const NamedGradients& feeds, const std::string& fetch) {
    return context.graph().Run(feeds, {fetch});
  };
  EXPECT_TRUE(Fails(run({}, "Add"), kInvalid, {"placeholder \"x\" is needed"}));
  EXPECT_TRUE(Fails(run({}, "Sub"), kInvalid, {"no node \"Sub\""}));
  EXPECT_TRUE(Fails(run({}, "Add:1"), kInvalid, {"\"Add:1\"", "1 outputs"}));
  EXPECT_TRUE(Fails(run({}, "Add:x"), kInvalid, {"\"Add:x\" is not the name of an output"}));
  EXPECT_TRUE(Fails(run({{"x", Ids({1})}}, "Add"), kInvalid,
                    {"feed \"x\": got int64[1], expected float64[?]"}));
  EXPECT_TRUE(Fails(run({{"x", Numbers({1, 2, 3})}}, "Add"), kInvalid,
                    {"node \"Add\": Add(float64[3], float64[2])"}));
}

TEST(GraphTest, ALongChainIsTracedDifferentiatedStoredAndRunWithinTheStack) {
  constexpr int kLength = 100'000;
  TracingContext context;
  const Value x = context.Placeholder("x", NumberType());
  Value y = x;
  for (int i = 0; i < kLength; ++i) y = y + x;
  const std::string gradient = context.NameOf(context.AddGradients(y, {x})[0]);
  v1::Graph message;
  ASSERT_TRUE(message.ParseFromString(Must(context.graph().Serialize())));
  std::reverse(message.mutable_nodes()->pointer_begin(), message.mutable_nodes()->pointer_end());
  const Graph loaded = Must(Graph::Parse(message.SerializeAsString()));
  EXPECT_EQ(RunForNumber(loaded, {{"x", Number(1)}}, gradient), kLength + 1);
}

TEST(FunctionTest, APartOfAGraphBecomesAFunctionThatOutlivesIt) {
  Function function;
  {
    TracingContext context;
    context.NameOf(-Square(Exp(context.Placeholder("x", NumberType()))));
    EXPECT_TRUE(Fails(context.graph().ToFunction("f", {}, {"Neg"}), kInvalid, {"\"x\" is needed"}));
    EXPECT_TRUE(Fails(context.graph().ToFunction("f", {"x", "x:0"}, {}), kInvalid, {"twice"}));
    EXPECT_TRUE(Fails(context.graph().ToFunction("", {"x"}, {}), kInvalid, {"function name"}));
    function = Must(context.graph().ToFunction("f", {"Exp"}, {"Neg", "Exp"}));
  }
  const Values results = RunEagerly(Calling(function), {Number(3)});
  EXPECT_EQ(results[0].item(), -9);
  EXPECT_EQ(results[1].item(), 3);
}

TEST(FunctionTest, ACallIsCheckedAgainstTheParameters) {
  for (const auto run : {RunEagerly, RunTraced}) {
    EXPECT_TRUE(Throws([&] { run(Calling(Scale("f", 2)), {}); }, {"\"f\" takes 1 arguments"}));
    EXPECT_TRUE(Throws([&] { run(Calling(Scale("f", 2)), {Index(1)}); },
                       {"argument 0 of function \"f\" is int64[], expected float64[]"}));
    EXPECT_TRUE(Throws([&] { run(Calling(Function::Named("g")), {}); }, {"\"g\" is not defined"}));
  }
}

// A function that gives the arguments at `results`.
Function Picking(const std::string& name, const Types& parameters, const Ints& results) {
  return Trace(name, parameters, [&](Context&, ValueSpan x) {
    Values picked;
    for (const int64_t i : results) picked.push_back(x[i]);
    return picked;
  });
}

TEST(FunctionTest, AGradientIsAttachedOnlyIfItsSignatureFits) {
  const Type pair{DType::kFloat64, {2}};
  const Type any{DType::kFloat64};
  const Type index{DType::kInt64, Shape{}};
  const Type number = NumberType();
  const Function f =
      Trace("f", {pair, index}, [](Context&, ValueSpan x) { return Values{Gather(x[0], x[1])}; });
  const struct {
    Types takes;
    Ints gives;
    const char* message;
  } kMisfits[] = {
      {{pair, index},
       {0, 1},
       "takes (float64[2], int64[]), expected (float64[2], int64[], float64[])"},
      {{pair, index, number, number}, {0, 1}, "it takes"},
      {{number, pair, index}, {1, 2}, "it takes"},
      {{pair, index, pair}, {0, 1}, "it takes"},
      {{pair, index, {DType::kFloat32, Shape{}}}, {0, 1}, "it takes"},
      {{pair, index, number}, {0}, "gives (float64[2]), expected (float64[2], int64[])"},
      {{pair, index, number}, {0, 1, 2}, "it gives"},
      {{pair, index, number}, {2, 1}, "it gives"},
      {{any, index, number}, {1, 1}, "it gives"},
  };
  for (const auto& c : kMisfits) {
    const Function g = Picking("g", c.takes, c.gives);
    FunctionLibrary library;
    EXPECT_TRUE(Fails(library.Add(f, g), kInvalid, {"\"g\"", "gradient of \"f\"", c.message}));
    EXPECT_TRUE(library.empty());
    EXPECT_TRUE(Throws([&] { f.WithGradient(g); }, {c.message}));
  }

  // Shapes may be unknown, and nothing reads what is given for the index.
  const Function fitting = f.WithGradient(Picking("g", {any, index, any}, {0, 2}));
  const Values results = RunEagerly(WithGradients(Calling(fitting)), {Numbers({3, 4}), Index(1)});
  EXPECT_THAT(Elements(results[1]), ElementsAre(3, 4));
}

// "f", whose gradient "g" lacks a parameter. Only a stored graph can hold such a pair.
Function StoredWithAWrongGradient() {
  Graph graph;
  Must(graph.functions().Add(Scale("f", 2)));
  Must(graph.functions().Add(Scale("g", 3)));
  v1::Graph link;
  link.add_gradients()->set_function("f");
  link.mutable_gradients(0)->set_gradient("g");
  const Graph loaded = Must(Graph::Parse(Must(graph.Serialize()) + link.SerializeAsString()));
  return loaded.functions().Find("f").value();
}

TEST(FunctionTest, AStoredGradientOfTheWrongSignatureIsAnErrorWhenItIsUsed) {
  const Program program = Calling(StoredWithAWrongGradient());
  for (const auto run : {RunEagerly, RunTraced}) {
    EXPECT_EQ(run(program, {Number(1)})[0].item(), 2);
    EXPECT_TRUE(Throws([&] { run(WithGradients(program), {Number(1)}); },
                       {"the gradient of \"f\"", "\"g\" takes 1 arguments"}));
  }
}

TEST(FunctionTest, AGradientLinkedAfterTracingReachesCallsInsideOtherFunctions) {
  const Function inner = Scale("inner", 2);
  TracingContext context;
  Tape tape(context);
  const Value x = tape.Watch(Number(1));
  const Value y = Call(context, Trace("outer", {NumberType()}, Calling(inner)), {x})[0];
  Must(context.functions().Add(inner, ScaleGradient("g", 7)));
  EXPECT_EQ(Fetch(context, tape.Gradients(y, {x}))[0].item(), 7);
}

TEST(FunctionTest, AnEagerContextCallsItsFunctionsByName) {
  EagerContext context;
  Must(context.functions().Add(Scale("f", 2), ScaleGradient("g", 7)));
  const Values results =
      WithGradients(Calling(Function::Named("f")))(context, {context.Import(Number(5))});
  EXPECT_EQ(results[0].item(), 10);
  EXPECT_EQ(results[1].item(), 7);
}

TEST(LibraryTest, AddingWhatIsThereChangesNothing) {
  Graph graph;
  Must(graph.functions().Add(Scale("f", 2), ScaleGradient("g", 7)));
  const std::string before = Must(graph.Serialize());
  Must(graph.functions().Add(Scale("f", 2), ScaleGradient("g", 7)));
  Must(graph.functions().Add(Scale("f", 2)));
  EXPECT_EQ(Must(graph.Serialize()), before);
}

TEST(LibraryTest, OneGradientServesTwoFunctionsAndCanBeLinkedLater) {
  FunctionLibrary library;
  const Function gradient = ScaleGradient("g", 7);
  Must(library.Add(Scale("a", 2), gradient));
  Must(library.Add(Scale("b", 3)));
  EXPECT_THAT(library.gradients(), ElementsAre(Pair("a", "g")));
  Must(library.Add(Scale("b", 3), gradient));
  EXPECT_THAT(library.names(), ElementsAre("a", "b", "g"));
  EXPECT_THAT(library.gradients(), ElementsAre(Pair("a", "g"), Pair("b", "g")));
}

TEST(LibraryTest, AFunctionBringsWhatItCallsAndNothingElse) {
  FunctionLibrary source;
  Must(source.Add(Scale("unrelated", 1)));
  const Function inner = Scale("inner", 2).WithGradient(ScaleGradient("g", 7));
  Must(source.Add(Trace("outer", {NumberType()}, Calling(inner))));
  FunctionLibrary library;
  Must(library.Add(source.Find("outer")->WithName("renamed")));
  EXPECT_THAT(library.names(), ElementsAre("g", "inner", "renamed"));
  EXPECT_THAT(library.gradients(), ElementsAre(Pair("inner", "g")));
}

TEST(LibraryTest, AFailedAdditionLeavesTheGraphAsItWas) {
  Graph graph;
  FunctionLibrary& library = graph.functions();
  const Function f = Scale("f", 2);
  Must(library.Add(f, ScaleGradient("g", 7)));
  const std::string before = Must(graph.Serialize());

  EXPECT_TRUE(Fails(library.Add(Function()), kInvalid, {"null"}));
  EXPECT_TRUE(Fails(library.Add(Scale("new", 1), Function()), kInvalid, {"\"new\"", "null"}));
  EXPECT_TRUE(Fails(library.Add(Scale("f", 3)), kInvalid, {"different function", "\"f\""}));
  EXPECT_TRUE(Fails(library.Add(Scale("new", 1), ScaleGradient("g", 8)), kInvalid, {"\"g\""}));
  EXPECT_TRUE(Fails(library.Add(Trace("new", {NumberType()}, Calling(Scale("f", 3)))), kInvalid,
                    {"different function", "\"f\""}));
  EXPECT_TRUE(Fails(library.Add(f, ScaleGradient("h", 8)), kInvalid, {"\"f\"", "\"g\"", "\"h\""}));
  EXPECT_EQ(Must(graph.Serialize()), before);
}

TEST(GraphTest, FailingToAddANodeOrGradientsLeavesTheGraphAsItWas) {
  const std::string own_op = RegisterOpWithNoGradient();
  TracingContext context;
  const Value x = context.Placeholder("x", NumberType());
  const Value slices = context.Placeholder("s", {DType::kFloat64, {2}, Layout::kSparse});
  const Value history = context.Placeholder("h", {DType::kFloat64, {2}, Layout::kHistory});
  TracingContext other;
  const Value foreign = other.Placeholder("p", NumberType());
  const Value y = Exp(Call(context, StoredWithAWrongGradient(), {x})[0]);
  const std::string before = Must(context.graph().Serialize());
  EXPECT_TRUE(Throws([&] { context.AddGradients(y, {x}); }, {"the gradient of \"f\""}));
  EXPECT_TRUE(Throws([&] { Call(context, Scale("f", 3), {Number(1)}); }, {"different function"}));
  EXPECT_TRUE(Throws([&] { MatMul(slices, x); }, {"rank"}));
  // Each of these fails after an input that needs a node of its own.
  const auto add = [&](const Value& first, const Value& second) {
    return Operation(context, "Add").AddInput(first).AddInput(second);
  };
  EXPECT_TRUE(Throws([&] { add(slices, x).SetNodeName("a:b").Execute(); }, {"\"a:b\""}));
  EXPECT_TRUE(Throws([&] { add(slices, x).SetAttribute("f", 1).Execute(); }, {"no attribute"}));
  Operation clashing(context, own_op);
  clashing.AddInput(slices).SetAttribute("f", Scale("f", 3));
  EXPECT_TRUE(Throws([&] { clashing.Execute(); }, {"different function"}));
  EXPECT_TRUE(Throws([&] { add(slices, history).Execute(); }, {"expected slices"}));
  EXPECT_TRUE(Throws([&] { add(slices, foreign).Execute(); }, {"another trace"}));
  EXPECT_TRUE(Throws([&] { add(Number(1), foreign).Execute(); }, {"another trace"}));
  EXPECT_EQ(Must(context.graph().Serialize()), before);
}

// What data/graph_v1.pb holds: y = 2 * (the sum of the first n rows of table, each counted only if
// it is positive), where the doubling has the attached gradient 7.
Graph GraphOfEveryFeature() {
  TracingContext context;
  const Value table = context.Placeholder("table", {DType::kFloat64, {kUnknownDim}});
  const Value n = context.Placeholder("n", {DType::kInt64, Shape{}});
  Tape tape(context);
  tape.Watch(table);
  const auto body = [&](ValueSpan v) -> Values {
    const Value row = Gather(table, v[0]);
    return {v[0] + 1,
            If(row > 0, [&] { return Values{v[1] + row}; }, [&] { return Values{v[1]}; })[0]};
  };
  const Value sum =
      While(context, [&](ValueSpan v) { return v[0] < n; }, body, {Index(0), Number(0)})[1];
  const Value y =
      Call(context, Scale("double", 2).WithGradient(ScaleGradient("seven", 7)), {sum})[0];
  Operation(context, "Identity").SetNodeName("y").AddInput(y).Execute();
  const Value gradient = tape.Gradients(y, {table}, {.keep_sparse = true})[0];
  Operation(context, "Identity").SetNodeName("dtable").AddInput(gradient).Execute();
  return context.graph();
}

void ExpectItRunsAndDifferentiates(const Graph& graph) {
  const NamedGradients feeds = {{"table", Numbers({1, -2, 4, 8})}, {"n", Index(3)}};
  TracingContext context(graph);
  const Value again = context.AddGradients(context.Find("y"), {context.Find("table")})[0];
  const Values results = Fetch(context, {context.Find("y"), context.Find("dtable"), again}, feeds);
  EXPECT_EQ(results[0].item(), 10);
  EXPECT_TRUE(results[1].is_sparse());
  EXPECT_THAT(Elements(results[1]), ElementsAre(7, 0, 7, 0));
  EXPECT_THAT(Elements(results[2]), ElementsAre(7, 0, 7, 0));
}

TEST(SerializationTest, IsDeterministicAndLosesNothing) {
  const std::string bytes = Must(GraphOfEveryFeature().Serialize());
  EXPECT_EQ(Must(GraphOfEveryFeature().Serialize()), bytes);
  const Graph loaded = Must(Graph::Parse(bytes));
  EXPECT_EQ(Must(loaded.Serialize()), bytes);
  ExpectItRunsAndDifferentiates(loaded);
}

TEST(SerializationTest, ListsFunctionsAndGradientPairsInOrderOfName) {
  Graph graph;
  Must(graph.functions().Add(Scale("z", 1), ScaleGradient("m", 1)));
  Must(graph.functions().Add(Scale("a", 1), ScaleGradient("m", 1)));
  v1::Graph message;
  ASSERT_TRUE(message.ParseFromString(Must(graph.Serialize())));
  std::string listing;
  for (const auto& function : message.functions()) listing += function.name() + " ";
  for (const auto& pair : message.gradients())
    listing += pair.function() + "'=" + pair.gradient() + " ";
  EXPECT_EQ(listing, "a m z a'=m z'=m ");
}

// Never replace this file. A new format adds a file of its own.
TEST(SerializationTest, OpensAGraphThatWasStoredInFormat1) {
  std::ifstream file(STORED_GRAPHS "/graph_v1.pb", std::ios::binary);
  ExpectItRunsAndDifferentiates(
      Must(Graph::Parse(std::string(std::istreambuf_iterator<char>(file), {}))));
}

TEST(SerializationTest, OpensAGraphWithAnAttributeThatItsOpDoesNotRead) {
  const Graph graph = Must(ParseText(
      "nodes {name: 'x' op: 'Placeholder' attributes {name: 'dtype' type: DATA_TYPE_FLOAT64}} "
      "nodes {name: 'y' op: 'Sum' inputs: 'x' attributes {name: 'axis' ints {values: 0}} "
      "attributes {name: 'keep_dims' bool_value: false}}"));
  TracingContext context(Must(Graph::Parse(Must(graph.Serialize()))));
  const Value y = context.Find("y");
  const Values results = Fetch(context, {y, context.AddGradients(y, {context.Find("x")})[0]},
                               {{"x", Numbers({1, 2, 3, 4}).Reshape({2, 2})}});
  EXPECT_EQ(results[0].item(), 10);
  EXPECT_THAT(Elements(results[1]), ElementsAre(1, 1, 1, 1));
}

TEST(SerializationTest, AMalformedGraphIsAClearError) {
  const std::string x =
      "nodes {name: 'x' op: 'Placeholder' attributes {name: 'dtype' type: DATA_TYPE_FLOAT32}} ";
  const auto constant = [](const std::string& tensor) {
    return "nodes {name: 'c' op: 'Const' attributes {name: 'value' tensor {" + tensor + "}}}";
  };
  const struct {
    std::string text;
    const char* message;
  } kCases[] = {
      {"nodes {name: 'a' op: 'Neg' inputs: 'b'} nodes {name: 'b' op: 'Neg' inputs: 'a'}",
       "there is a cycle through node \"a\""},
      {"nodes {name: 'a' op: 'Neg' inputs: 'a'}", "cycle"},
      {"nodes {name: 'a' op: 'Frobnicate'}", "node \"a\": there is no op \"Frobnicate\""},
      {"nodes {name: 'a' op: 'Neg' inputs: 'gone'}", "no node \"gone\""},
      {x + "nodes {name: 'a' op: 'Neg' inputs: 'x:1'}", "there is no \"x:1\""},
      {x + "nodes {name: 'a' op: 'Add' inputs: 'x'}", "got 1 inputs, expected 2"},
      {x + "nodes {op: 'Neg' inputs: 'x'}", "the node name \"\""},
      {x + x, "two nodes are named \"x\""},
      {"nodes {name: 'x' op: 'Placeholder' attributes {name: 'dtype'}}", "has no value"},
      {"nodes {name: 'a' op: 'Call' attributes {name: 'function' function: 'f'}}", "not defined"},
      {x + "nodes {name: 'a' op: 'Neg' inputs: 'x' attributes {int_value: 1}}",
       "the attribute name \"\""},
      {x + "nodes {name: 'a' op: 'Neg' inputs: 'x' attributes {name: 'f' function: ':'}}",
       "the function name \":\""},
      {constant("dtype: DATA_TYPE_INT32 shape: 2 data: 'abc'"), "has 3 bytes, expected 8"},
      {constant("dtype: DATA_TYPE_BOOL data: '2'"), "neither 0 nor 1"},
      {constant("dtype: DATA_TYPE_INT32 shape: -4"), "negative dimension"},
      {constant("dtype: 9"), "9 is not a dtype"},
      {"functions {name: 'f'} functions {name: 'f'}", "function \"f\": it is defined twice"},
      {"functions {name: 'f' " + x + "results {name: 'x' type {dtype: DATA_TYPE_INT32}}}",
       "is declared as int32"},
      {"functions {name: 'f'} gradients {function: 'f' gradient: 'g'}", "not both defined"},
  };
  for (const auto& c : kCases) EXPECT_TRUE(Fails(ParseText(c.text), kInvalid, {c.message}));
  EXPECT_TRUE(Fails(Graph::Parse(""), kInvalid, {"not a gradpool.v1.Graph"}));
  EXPECT_TRUE(Fails(Graph::Parse("\x08\x02"), kInvalid, {"in format 2", "up to 1"}));
}

TEST(SerializationTest, RunawayRecursionIsAClearError) {
  const std::string type = "type {dtype: DATA_TYPE_FLOAT64 shape {}}";
  const Graph graph = Must(ParseText(
      "functions {name: 'f' parameters {name: 'x' " + type + "} results {name: 'y' " + type +
      "} nodes {name: 'y' op: 'Call' inputs: 'x' attributes {name: 'function' function: 'f'}}}"));
  const Program program = Calling(*graph.functions().Find("f"));
  EXPECT_TRUE(Throws([&] { RunTraced(program, {Number(1)}); }, {"\"f\"", "recursion"}));
  EXPECT_TRUE(Throws([&] { RunTraced(WithGradients(program), {Number(1)}); }, {"recursion"}));
}

// Flips bits, one at a time. What still loads must be stored again, and run or be refused cleanly.
void ExpectDamageIsHarmless(const Graph& original, const NamedGradients& feeds,
                            const std::vector<std::string>& fetches) {
  const std::string bytes = Must(original.Serialize());
  int refused = 0;
  int ran = 0;
  for (size_t i = 0; i < bytes.size(); i += 3) {
    SCOPED_TRACE("byte " + std::to_string(i));
    std::string damaged = bytes;
    damaged[i] = static_cast<char>(damaged[i] ^ (1 << i % 7));
    const absl::StatusOr<Graph> graph = Graph::Parse(damaged);
    if (!graph.ok()) {
      ASSERT_EQ(graph.status().code(), kInvalid) << graph.status();
      ++refused;
      continue;
    }
    const std::string stored = Must(graph->Serialize());
    const Graph reloaded = Must(Graph::Parse(stored));
    ASSERT_EQ(Must(reloaded.Serialize()), stored);
    const absl::Status status = graph->Run(feeds, fetches).status();
    ASSERT_TRUE(status.ok() || status.code() == kInvalid) << status;
    ASSERT_EQ(reloaded.Run(feeds, fetches).status().code(), status.code());
    ran += status.ok();
  }
  EXPECT_GT(refused, 0);
  EXPECT_GT(ran, 0);
}

// The loop has no iterations, because with a damaged counter it would never end.
TEST(SerializationTest, ADamagedGraphIsRefusedOrLoadsAsAValidOne) {
  ExpectDamageIsHarmless(GraphOfEveryFeature(), {{"table", Numbers({1, -2})}, {"n", Index(0)}},
                         {"y", "dtable"});
}

// This one does iterate. If either counter is damaged the other ends it, at 3 or at the last row.
TEST(SerializationTest, ADamagedLoopRunsOrIsRefused) {
  TracingContext context;
  const Value table = context.Placeholder("table", {DType::kFloat64, {kUnknownDim}});
  const auto body = [&](ValueSpan v) -> Values {
    const Value row = Gather(table, v[1]);
    const Branch doubled = [&] { return Call(context, Scale("double", 2), {row}); };
    return {v[0] + 1, v[1] + 1, v[2] + If(row > 0, doubled, [&] { return Values{row}; })[0]};
  };
  const std::string sum = context.NameOf(While(context, [](ValueSpan v) { return v[0] < 3; }, body,
                                               {Index(0), Index(0), Number(0)})[2]);
  const NamedGradients feeds = {{"table", Numbers({1, -2, 4, 8})}};
  EXPECT_EQ(RunForNumber(context.graph(), feeds, sum), 8);
  ExpectDamageIsHarmless(context.graph(), feeds, {sum});
}

}  // namespace
}  // namespace gradpool::autodiff
