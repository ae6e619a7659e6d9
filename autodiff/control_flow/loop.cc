#include "autodiff/control_flow/loop.h"

#include "autodiff/builtin_ops.h"
#include "autodiff/control_flow/history.h"
#include "autodiff/control_flow/nested_trace.h"
#include "autodiff/control_flow/selector.h"
#include "autodiff/graph/handed_on.h"
#include "autodiff/graph/replay.h"
#include "gradpool/autodiff/control_flow.h"

namespace gradpool::autodiff {
namespace {

void CheckCondition(const Type& type) {
  CheckSelector("the condition of While", type, DType::kBool);
}

void CheckCount(size_t results, size_t variables) {
  if (results != variables) {
    Fail("the body of While gives %d values for %d variables", results, variables);
  }
}

void CheckNext(size_t index, const Type& next, const Type& variable) {
  if (!Compatible(next, variable)) {
    Fail("variable %d of While is %s, but the body gives %s", index, ToString(variable),
         ToString(next));
  }
}

void CheckNext(ValueSpan next, ValueSpan variables) {
  CheckCount(next.size(), variables.size());
  for (size_t i = 0; i < next.size(); ++i) {
    if (next[i].is_absent()) Fail("the body of While gives an absent value for variable %d", i);
    CheckNext(i, next[i].type(), variables[i].type());
  }
}

Values RunLoop(Context& context, absl::FunctionRef<Value(ValueSpan)> condition,
               absl::FunctionRef<Values(ValueSpan)> body, ValueSpan initial) {
  Values variables;
  for (const Value& value : initial) variables.push_back(context.Import(value));
  while (true) {
    const Value go_on = condition(variables);
    CheckCondition(go_on.type());
    if (go_on.item() == 0) return variables;
    const Values next = body(variables);
    CheckNext(next, variables);
    for (size_t i = 0; i < next.size(); ++i) {
      variables[i] = InLayout(context, next[i], variables[i].type().layout);
    }
  }
}

Values TraceLoop(Context& context, absl::FunctionRef<Value(ValueSpan)> condition,
                 absl::FunctionRef<Values(ValueSpan)> body, ValueSpan initial) {
  NestedTrace test(context, TypesOf(initial));
  NestedTrace step(context, TypesOf(initial));
  const Values go_on = test.Run([&]() -> Values { return {condition(test.parameters())}; });
  Values next = step.Run([&] { return body(step.parameters()); });
  CheckNext(next, initial);

  Values inputs(initial.begin(), initial.end());
  if (test.needs_iteration() || step.needs_iteration()) {
    test.AddIteration();
    next.push_back(step.Run([&]() -> Values { return {step.AddIteration() + 1}; })[0]);
    inputs.push_back(Tensor::Scalar<int64_t>(0));
  }

  // What either captures becomes a further variable, which the body hands on.
  Values captures;
  test.CollectCaptures(captures);
  step.CollectCaptures(captures);
  next.insert(next.end(), captures.begin(), captures.end());
  inputs.insert(inputs.end(), captures.begin(), captures.end());
  const Function body_function = step.Finish("loop_body", captures, next);
  Attributes attributes = {{"cond", test.Finish("loop_condition", captures, go_on)},
                           {"body", body_function}};
  // Without this the gradient has to run the loop a second time.
  if (context.is_recording()) attributes.Set("history", ChangingVariables(body_function));
  Values outputs = context.Execute(FindOp("While"), inputs, attributes);
  outputs.resize(initial.size());
  return outputs;
}

const Ints& Remembered(const OpCall& call) {
  const Ints& variables = call.attributes.Get<Ints>("history");
  for (const int64_t i : variables) {
    if (i < 0 || i >= std::ssize(call.inputs)) Fail("there is no variable %d to remember", i);
  }
  return variables;
}

Types InferLoop(const OpCall& call) {
  const auto& condition = call.attributes.Get<Function>("cond");
  const auto& body = call.attributes.Get<Function>("body");
  CheckArguments(condition, call.inputs);
  CheckArguments(body, call.inputs);
  if (condition.results().size() != 1) {
    Fail("the condition of While gives %d values, expected 1", condition.results().size());
  }
  CheckCondition(condition.results()[0]);
  CheckCount(body.results().size(), call.inputs.size());
  Types outputs = TypesOf(call.inputs);
  for (size_t i = 0; i < call.inputs.size(); ++i) CheckNext(i, body.results()[i], outputs[i]);
  if (call.attributes.Find("history") == nullptr) return outputs;

  outputs.push_back({DType::kInt64, ScalarShape()});
  for (const int64_t i : Remembered(call)) outputs.push_back(HistoryOf(call.inputs[i].type()));
  return outputs;
}

Values ExpandLoop(Context& context, const OpCall& call, const Types& /*outputs*/) {
  const auto& condition = call.attributes.Get<Function>("cond");
  const auto& body = call.attributes.Get<Function>("body");
  const bool keeps_history = call.attributes.Find("history") != nullptr;
  const Ints remembered = keeps_history ? Remembered(call) : Ints();
  std::vector<History> histories(remembered.size());
  int64_t tests = 0;
  const auto test = [&](ValueSpan variables) {
    ++tests;
    for (size_t i = 0; i < remembered.size(); ++i) histories[i].push_back(variables[remembered[i]]);
    return Inline(context, condition, variables)[0];
  };
  const auto step = [&](ValueSpan variables) { return Inline(context, body, variables); };
  Values outputs = RunLoop(context, test, step, call.inputs);
  if (!keeps_history) return outputs;

  outputs.push_back(context.Import(Tensor::Scalar(tests - 1)));
  for (const History& history : histories) outputs.push_back(Remember(history));
  return outputs;
}

}  // namespace

Ints ChangingVariables(const Function& body) {
  const std::vector<int> origins = HandedOn(body);
  Ints changing;
  for (int i = 0; i < std::ssize(origins); ++i) {
    if (origins[i] != i) changing.push_back(i);
  }
  return changing;
}

OpList LoopOps() {
  return {{.name = "While",
           .attributes = {{"cond"}, {"body"}},
           .infer = InferLoop,
           .expand = ExpandLoop,
           .takes_any_layout = true,
           .gradient = Rule(kKeepInputs | kKeepOutputs, LoopGradient)}};
}

Values While(Context& context, const std::function<Value(ValueSpan)>& condition,
             const std::function<Values(ValueSpan)>& body, ValueSpan variables) {
  return (context.is_tracing() ? TraceLoop : RunLoop)(context.current(), condition, body,
                                                      variables);
}

}  // namespace gradpool::autodiff
