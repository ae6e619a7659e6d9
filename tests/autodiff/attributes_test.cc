// Attributes that are given by name: which an op takes, and their defaults.
#include "gradpool/v1/graph.pb.h"
#include "tests/autodiff/support.h"

namespace gradpool::autodiff {
namespace {

TEST(AttributesTest, EveryBuiltInOpRefusesAnUnknownOne) {
  EagerContext context;
  for (const std::string& op : RegisteredOps()) {
    if (op.starts_with("Test")) continue;
    EXPECT_TRUE(Throws([&] { Operation(context, op).SetAttribute("axsi", 0).Execute(); },
                       {"op \"" + op + "\" has no attribute \"axsi\""}));
  }
}

TEST(AttributesTest, TheErrorListsThoseThatTheOpTakes) {
  const std::pair<const char*, std::string> kCases[] = {
      {"Neg", "none"},
      {"Sum", R"("axes", "keep_dims")"},
      {"BatchMatMul", R"("adj_x", "adj_y")"},
      {"Dimension", R"("axis")"},
      {"MaxPool", R"("ksize", "strides", "padding")"},
      {"Placeholder", R"("dtype", "shape", "sparse")"},
      {"If", R"("then_branch", "else_branch")"},
  };
  TracingContext context;
  for (const auto& [op, known] : kCases) {
    const Operation operation = Operation(context, op).SetAttribute("transpose_a", true);
    EXPECT_TRUE(Throws([&] { operation.Execute(); }, {"it takes " + known})) << op;
  }
}

TEST(AttributesTest, TheDefaultsAreThoseOfTheFunctions) {
  const Value x = Numbers({1, -2, 3, 4}).Reshape({2, 2});
  const struct {
    const char* op;
    Values inputs;
    Value expected;
    bool has_axes = false;
  } kCases[] = {
      {"Gelu", {x}, Gelu(x)},
      {"MatMul", {x, x}, MatMul(x, x)},
      {"BatchMatMul", {x, x}, BatchMatMul(x, x)},
      {"Sum", {x}, Sum(x)},
      {"Mean", {x}, Mean(x)},
      {"Max", {x}, Max(x)},
      {"Sum", {x}, Sum(x, {0}), true},
  };
  EagerContext context;
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.op);
    Operation operation(context, c.op);
    if (c.has_axes) operation.SetAttribute("axes", Ints{0});
    const Value actual = operation.AddInputList(c.inputs).Execute()[0];
    EXPECT_EQ(actual.type(), c.expected.type());
    EXPECT_EQ(Elements(actual), Elements(c.expected));
  }
}

TEST(AttributesTest, ADefaultIsStoredWithTheNodeAndSuppliedToOneThatLacksIt) {
  TracingContext context;
  Operation(context, "Gelu").AddInput(Number(1)).Execute();
  const std::string bytes = Must(context.graph().Serialize());
  v1::Graph message;
  ASSERT_TRUE(message.ParseFromString(bytes));
  ASSERT_EQ(message.nodes(1).attributes_size(), 1);

  message.mutable_nodes(1)->clear_attributes();

  EXPECT_EQ(Must(Must(Graph::Parse(message.SerializeAsString())).Serialize()), bytes);
}

TEST(AttributesTest, AUsersOpCanListItsOwn) {
  const std::string op = RegisterOpWithNoGradient({{"axis"}, {"scale", 1.5}});
  Doubles scales;
  Must(RegisterGradient(op, [&](const OpCall& call, ValueSpan) {
    scales.push_back(call.attributes.Get<double>("scale"));
    return nullptr;
  }));
  EagerContext context;
  Tape tape(context);
  Operation operation(context, op);
  operation.AddInput(tape.Watch(Number(1))).Execute();
  operation.SetAttribute("scale", 2.0).Execute();
  EXPECT_THAT(scales, ElementsAre(1.5, 2));
  EXPECT_TRUE(Throws([&] { operation.SetAttribute("sacle", 3.0).Execute(); },
                     {R"(no attribute "sacle"; it takes "axis", "scale")"}));
}

}  // namespace
}  // namespace gradpool::autodiff
