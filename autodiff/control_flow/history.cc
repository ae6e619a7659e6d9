#include "autodiff/control_flow/history.h"

#include "autodiff/builtin_ops.h"
#include "autodiff/control_flow/selector.h"
#include "autodiff/ops/infer.h"
#include "autodiff/ops/rule.h"

namespace gradpool::autodiff {
namespace {

Types InferRemember(const OpCall& call) {
  ExpectAtLeast(call, 1);
  Type variable{CommonDType(call.inputs, Accept::kAnything)};
  for (const Value& value : call.inputs) {
    if (value.type().layout == Layout::kHistory) Fail("a history cannot be a changing variable");
    variable.shape = Unify(variable.shape, value.shape(), "the shapes");
  }
  Type history = HistoryOf(variable);
  if (history.shape.has_rank()) {
    Shape dims = history.shape.dims();
    dims[0] = std::ssize(call.inputs);
    history.shape = std::move(dims);
  }
  return {history};
}

Values RememberGradient(const Backward& b) {
  const Value dy = b.dy();
  Values gradients(b.num_inputs());
  for (int64_t i = 0; i < std::ssize(gradients); ++i) {
    if (b.needs(i)) gradients[i] = Gather(dy, Tensor::Scalar(i));
  }
  return gradients;
}

Types InferRecall(const OpCall& call) {
  ExpectInputs(call, 2);
  const Type& history = call.inputs[0].type();
  if (history.layout != Layout::kHistory) Fail("expected a loop's history");
  CheckSelector("the iteration", call.inputs[1].type(), DType::kInt64);
  Type variable{history.dtype};
  if (call.attributes.Get<bool>("sparse")) variable.layout = Layout::kSparse;
  if (history.shape.has_rank()) {
    variable.shape = Shape(history.shape.dims().begin() + 1, history.shape.dims().end());
  }
  return {variable};
}

Payload RecallForward(const OpCall& call, const Type& type) {
  const auto& history = std::get<History>(call.inputs[0].impl().payload);
  const int64_t iteration = *call.inputs[1].tensor().values<int64_t>().begin();
  if (iteration < 0 || iteration >= std::ssize(history))
    Fail("there is no iteration %d", iteration);
  const Value& value = history[iteration];
  if (value.type() != type)
    Fail("it holds %s, expected %s", ToString(value.type()), ToString(type));
  return value.impl().payload;
}

Values RecallGradient(const Backward& b) { return {MakeSlices(b.dy(), b.x(1), b.like(0))}; }

}  // namespace

OpList HistoryOps() {
  return {{.name = "Remember",
           .infer = InferRemember,
           .forward = [](const OpCall& call, const Type&) -> Payload {
             return History(call.inputs.begin(), call.inputs.end());
           },
           .takes_any_layout = true,
           .gradient = Rule(kKeepNothing, RememberGradient)},
          {.name = "Recall",
           .attributes = {{"sparse"}},
           .infer = InferRecall,
           .forward = RecallForward,
           .takes_any_layout = true,
           .gradient = Rule(kKeepSecondInput, RecallGradient)}};
}

Type HistoryOf(const Type& variable) {
  Type history{.dtype = variable.dtype, .layout = Layout::kHistory};
  if (variable.shape.has_rank()) {
    Shape dims = variable.shape.dims();
    dims.insert(dims.begin(), kUnknownDim);
    history.shape = std::move(dims);
  }
  return history;
}

Value Remember(ValueSpan values) { return Apply("Remember", values); }

Value Recall(const Value& history, const Value& iteration, Layout layout) {
  return Apply("Recall", {history, iteration}, {{"sparse", layout == Layout::kSparse}});
}

}  // namespace gradpool::autodiff
