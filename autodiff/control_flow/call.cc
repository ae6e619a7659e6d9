// Calling a function.
#include "autodiff/builtin_ops.h"
#include "autodiff/fail.h"
#include "autodiff/graph/replay.h"
#include "autodiff/ops/rule.h"
#include "base/text/text.h"
#include "gradpool/autodiff/control_flow.h"

namespace gradpool::autodiff {
namespace {

const Function& Callee(const Attributes& attributes) {
  return attributes.Get<Function>("function");
}

Types InferCall(const OpCall& call) {
  CheckArguments(Callee(call.attributes), call.inputs);
  return Callee(call.attributes).results();
}

Values ExpandCall(Context& context, const OpCall& call, const Types& /*outputs*/) {
  return Inline(context, Callee(call.attributes), call.inputs);
}

bool HasAttachedGradient(const OpCall& call) {
  return Callee(call.attributes).gradient().has_value();
}

Values CallGradient(const Backward& b) {
  const Function function = Bind(Callee(b.attributes), b.context.functions());
  const std::optional<Function> gradient = function.gradient();
  if (!gradient) {
    return Differentiate(b.context, function, b.kept_inputs, b.request, Unused::kGetsZeros);
  }
  const auto call_gradient = [&] {
    Values arguments(b.kept_inputs.begin(), b.kept_inputs.end());
    for (size_t i = 0; i < b.kept_outputs.size(); ++i) arguments.push_back(b.dy(i));
    if (gradient->results().size() != b.num_inputs()) {
      Fail("function %s gives %d results, expected one for each of %d arguments",
           Quote(gradient->name()), gradient->results().size(), b.num_inputs());
    }
    return Call(b.context, *gradient, arguments);
  };
  return Explained(call_gradient, [&] { return "the gradient of " + Quote(function.name()); });
}

}  // namespace

OpList CallOps() {
  return {{.name = "Call",
           .attributes = {{"function"}},
           .infer = InferCall,
           .expand = ExpandCall,
           .is_opaque = HasAttachedGradient,
           .takes_any_layout = true,
           .gradient = Rule(kKeepInputs | kKeepOutputShapes, CallGradient)}};
}

Values Call(Context& context, const Function& function, ValueSpan arguments) {
  return context.current().Execute(FindOp("Call"), arguments, {{"function", function}});
}

}  // namespace gradpool::autodiff
