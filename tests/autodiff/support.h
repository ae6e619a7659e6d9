// What the autodiff tests share.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include "gradpool/autodiff.h"
#include "tests/support/matchers.h"

namespace gradpool::autodiff {

using test::Fails;
using test::Ids;
using test::Must;
using testing::ElementsAre;
using Doubles = std::vector<double>;

inline constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;

inline Tensor Number(double value) { return Tensor::Scalar(value); }
inline Tensor Numbers(const Doubles& values) { return Tensor::Vector(values); }
inline Tensor Index(int64_t value) { return Tensor::Scalar(value); }
inline Type NumberType() { return {DType::kFloat64, Shape{}}; }

// Made dense if need be.
inline Doubles Elements(const Value& value) { return ToDense(value).tensor().ToDoubles(); }

inline Value AsValue(const Gradient& gradient) {
  return std::visit([](const auto& content) { return Value(content); }, gradient);
}

// EXPECT_TRUE(Throws([&] { ... }, {"words", "in the message"})).
inline testing::AssertionResult Throws(const std::function<void()>& body,
                                       std::initializer_list<std::string> words,
                                       absl::StatusCode code = kInvalid) {
  return Fails(Try(body), code, words);
}

inline int64_t CountOps(const Graph& graph, const std::string& op) {
  return std::ranges::count(graph.nodes(), op, &Graph::NodeSummary::op);
}

// Registers an op whose output is its input, and gives its name, which is new each time.
inline std::string RegisterOpWithNoGradient(std::vector<AttributeDefinition> attributes = {}) {
  std::string name = "TestCopy" + std::to_string(RegisteredOps().size());
  const auto infer = [](const OpCall& call) -> Types {
    if (call.inputs.size() != 1) throw Error(absl::InvalidArgumentError("expected one input"));
    return {{call.inputs[0].dtype(), call.inputs[0].shape()}};
  };
  const auto copy = [](const OpCall& call, absl::Span<Tensor> out) {
    out[0] = call.inputs[0].tensor();
  };
  Must(RegisterOp({name, infer, copy, std::move(attributes)}));
  return name;
}

// Some code of the inputs. Its results may be absent.
using Program = std::function<Values(Context&, ValueSpan)>;

inline Values RunEagerly(const Program& program, const std::vector<Tensor>& inputs) {
  EagerContext context;
  Values arguments;
  for (const Tensor& input : inputs) arguments.push_back(context.Import(input));
  return program(context, arguments);
}

// Fetches those of `values` that are not absent.
inline Values Fetch(TracingContext& context, Values values, const NamedGradients& feeds = {}) {
  std::vector<std::string> fetches;
  for (const Value& value : values) {
    if (!value.is_absent()) fetches.push_back(context.NameOf(value));
  }
  const std::vector<Gradient> results = OrThrow(context.graph().Run(feeds, fetches));
  auto next = results.begin();
  for (Value& value : values) {
    if (!value.is_absent()) value = AsValue(*next++);
  }
  return values;
}

// Traces into `context` with every dimension unknown, and runs the graph.
inline Values RunTracedIn(TracingContext& context, const Program& program,
                          const std::vector<Tensor>& inputs) {
  Values arguments;
  NamedGradients feeds;
  for (const Tensor& input : inputs) {
    arguments.push_back(
        context.Placeholder("input", {input.dtype(), Shape(input.rank(), kUnknownDim)}));
    feeds[context.NameOf(arguments.back())] = input;
  }
  return Fetch(context, program(context, arguments), feeds);
}

inline Values RunTraced(const Program& program, const std::vector<Tensor>& inputs) {
  TracingContext context;
  return RunTracedIn(context, program, inputs);
}

// The program that gives the first result of `program`, and then its gradient for each input.
inline Program WithGradients(const Program& program, GradientOptions options = {}) {
  return [=](Context& context, ValueSpan inputs) {
    Tape tape(context);
    for (const Value& input : inputs) tape.Watch(input);
    const Value target = program(context, inputs)[0];
    Values results = tape.Gradients(target, inputs, options);
    results.insert(results.begin(), target);
    return results;
  };
}

}  // namespace gradpool::autodiff
