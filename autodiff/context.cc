#include "gradpool/autodiff/context.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "autodiff/fail.h"
#include "autodiff/graph/function_body.h"
#include "autodiff/names.h"
#include "autodiff/op.h"
#include "autodiff/recording.h"
#include "autodiff/types.h"
#include "gradpool/autodiff/ops.h"

namespace gradpool::autodiff {
namespace {

// Runs `step` of a call, so that its errors begin "MatMul(float32[2, 3], float32[4, 5]): ".
template <typename Step>
decltype(auto) InCall(const OpCall& call, Step&& step) {
  return Explained(
      step, [&] { return absl::StrCat(std::string(call.op), "(", Describe(call.inputs), ")"); });
}

Types Infer(const Op& op, const OpCall& call) {
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    if (call.inputs[i].is_absent()) Fail("input %d is absent%s", i, call.inputs[i].WhyAbsent());
  }
  Types types = op.infer(call);
  for (const Type& type : types) CheckType(type);
  return types;
}

bool MustBeMadeDense(const Op& op, const OpCall& call, size_t input) {
  return call.inputs[input].type().layout != Layout::kDense && !op.takes_any_layout &&
         input < op.first_outline;
}

// A node's inputs can need nodes of their own, constants and ToDense. So that a failed call leaves
// none of those behind, all that could refuse it is checked before the first is added.
void CheckTraceable(Context& trace, const Op& op, const OpCall& call, std::string_view node_name) {
  if (!node_name.empty()) CheckName("node", node_name);
  FunctionLibrary library = trace.functions();
  MapFunctions(call.attributes, [&](const Function& function) {
    if (function.is_defined()) OrThrow(library.Add(function));
    return function;
  });
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    const Value& input = call.inputs[i];
    if (input.is_symbolic() && &input.context() != &trace.current()) {
      Fail("this %s belongs to another trace", ToString(input.type()));
    }
    if (!MustBeMadeDense(op, call, i)) continue;
    const Attributes none;
    const OpCall to_dense{"ToDense", call.inputs.subspan(i, 1), none};
    InCall(to_dense, [&] { return Infer(FindOp(to_dense.op), to_dense); });
  }
}

// The inputs with slices made dense, or nothing if the op can take them as they are.
std::optional<Values> Densified(Context& context, const Op& op, const OpCall& call) {
  std::optional<Values> dense;
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    if (!MustBeMadeDense(op, call, i)) continue;
    if (!dense) dense.emplace(call.inputs.begin(), call.inputs.end());
    (*dense)[i] = ToDense(context.Import(call.inputs[i]));
  }
  return dense;
}

void RequireElements(const Op& op, const OpCall& call) {
  for (size_t i = 0; i < std::min(call.inputs.size(), op.first_outline); ++i) {
    const Tensor* tensor = std::get_if<Tensor>(&call.inputs[i].impl().payload);
    if (tensor != nullptr && tensor->is_outline()) Fail("input %d has a shape but no elements", i);
  }
}

Tensor Allocate(const Type& type) {
  if (!IsFullyKnown(type.shape) || type.layout != Layout::kDense) {
    Fail("an output must be a tensor of known shape, but one is %s", ToString(type));
  }
  return Tensor::Uninitialized(type.dtype, type.shape.dims());
}

// Null if all the inputs are constants. A trace takes in values of any context.
Context* ContextOf(std::string_view op, ValueSpan inputs) {
  Context* eager = nullptr;
  bool mixed = false;
  for (const Value& input : inputs) {
    if (input.is_absent()) continue;
    if (input.is_symbolic()) return &input.context();
    Context* context = input.impl().context();
    if (context == nullptr) continue;
    mixed |= eager != nullptr && eager != context;
    eager = context;
  }
  // To pick either would hide the op from the other's tapes.
  if (mixed) Fail("the inputs of %s belong to different contexts; Import them into one", op);
  return eager;
}

}  // namespace

Context::Context() : handle_(std::make_shared<Context*>(this)) {}

Context::~Context() { *handle_ = nullptr; }

Context& Context::current() {
  Context* innermost = this;
  while (innermost->nested_ != nullptr) innermost = innermost->nested_;
  return *innermost;
}

bool Context::is_recording() const {
  return std::ranges::any_of(recordings_, &Recording::is_active);
}

Values Context::Execute(const Op& op, ValueSpan inputs, const Attributes& attributes,
                        std::string_view node_name) {
  const std::optional<Attributes> bound = BindFunctions(attributes, functions());
  OpCall call{op.name, inputs, bound ? *bound : attributes};
  Types types = InCall(call, [&] { return Infer(op, call); });
  if (is_tracing()) CheckTraceable(*this, op, call, node_name);
  const std::optional<Values> dense = Densified(*this, op, call);
  if (dense) call.inputs = *dense;
  if (op.expand != nullptr && !is_tracing() && !(op.is_opaque && op.is_opaque(call))) {
    return op.expand(*this, call, types);
  }
  Values outputs = Produce(op, call, std::move(types), node_name);
  for (Recording* recording : recordings_) recording->Record(op, call, outputs);
  return outputs;
}

Value EagerContext::Adopt(const Value& value) {
  const Value::Impl& impl = value.impl();
  if (impl.context() == this) return value;
  if (value.is_symbolic()) {
    Fail("this %s is being traced, so an eager context cannot use it", ToString(impl.type));
  }
  return Value(std::make_shared<const Value::Impl>(
      Value::Impl{impl.identity, handle(), impl.type, impl.payload}));
}

Values EagerContext::Produce(const Op& op, const OpCall& call, Types types,
                             std::string_view /*node_name*/) {
  Values outputs;
  if (op.expand != nullptr) {
    EagerContext unrecorded;
    for (const Value& result : op.expand(unrecorded, call, types)) {
      outputs.push_back(NewValue(handle(), result.type(), result.impl().payload));
    }
    return outputs;
  }
  InCall(call, [&] {
    for (const Value& input : call.inputs) {
      if (input.is_symbolic()) Fail("an eager context cannot use a value that is being traced");
    }
    RequireElements(op, call);
    if (op.forward != nullptr) {
      Payload payload = op.forward(call, types[0]);
      // Where the shape depends on the elements, only the result tells it.
      if (const auto* tensor = std::get_if<Tensor>(&payload)) types[0].shape = tensor->shape();
      outputs.push_back(NewValue(handle(), std::move(types[0]), std::move(payload)));
      return;
    }
    absl::InlinedVector<Tensor, 1> tensors;
    for (const Type& type : types) tensors.push_back(Allocate(type));
    op.kernel(call, absl::MakeSpan(tensors));
    for (size_t i = 0; i < types.size(); ++i) {
      if (tensors[i].dtype() != types[i].dtype || tensors[i].shape() != types[i].shape.dims()) {
        Fail("the kernel gave %s for output %d, expected %s", Describe(tensors[i]), i,
             ToString(types[i]));
      }
      outputs.push_back(NewValue(handle(), std::move(types[i]), std::move(tensors[i])));
    }
  });
  return outputs;
}

Values ApplyForAll(std::string_view op, ValueSpan inputs, const Attributes& attributes) {
  if (Context* context = ContextOf(op, inputs)) {
    return context->Execute(FindOwnOp(op), inputs, attributes);
  }
  // The results outlive this context, and so are constants too.
  return EagerContext().Execute(FindOwnOp(op), inputs, attributes);
}

Value Apply(std::string_view op, ValueSpan inputs, const Attributes& attributes) {
  return std::move(ApplyForAll(op, inputs, attributes)[0]);
}

}  // namespace gradpool::autodiff
