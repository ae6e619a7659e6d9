// TracingContext and Trace.
#include "autodiff/fail.h"
#include "autodiff/graph/function_body.h"
#include "autodiff/graph/trace_scope.h"
#include "autodiff/recording.h"
#include "autodiff/types.h"
#include "base/text/text.h"
#include "gradpool/autodiff/graph.h"

namespace gradpool::autodiff {

Value TracingContext::Placeholder(std::string_view name, const Type& type) {
  return Execute(FindOp("Placeholder"), {}, PlaceholderAttributes(type), name)[0];
}

std::string TracingContext::NameOf(const Value& value) {
  const Endpoint endpoint = EndpointOf(value);
  return graph_.nodes_->NameOf(endpoint);
}

Value TracingContext::Find(std::string_view name) {
  const Endpoint endpoint = graph_.nodes_->Find(name);
  return OutputsOf(endpoint.node)[endpoint.output];
}

Values TracingContext::AddGradients(const Value& target, ValueSpan sources,
                                    GradientOptions options) {
  const auto at = [&](Endpoint endpoint) { return OutputsOf(endpoint.node)[endpoint.output]; };
  const Value last = at(EndpointOf(target));
  Recording tape(*this, Tape::kOneUse);
  Values watched;
  for (const Value& source : sources) watched.push_back(at(EndpointOf(source)));
  const auto watch_outputs = [&](int node) {
    for (const Value& source : watched) {
      if (EndpointOf(source).node == node) tape.Watch(source);
    }
  };
  // Shows the tape what it would have seen had it been there from the start.
  for (int i = 0; i <= EndpointOf(last).node; ++i) {
    const Node& node = graph_.nodes_->nodes()[i];
    Values inputs;
    for (const Endpoint input : node.inputs) inputs.push_back(at(input));
    const Attributes bound = BindFunctions(node.attributes, functions()).value_or(node.attributes);
    tape.Record(*node.op, {node.op->name, inputs, bound}, Values(OutputsOf(i)));
    watch_outputs(i);
  }
  const auto num_nodes = static_cast<int>(graph_.nodes_->nodes().size());
  const FunctionLibrary library = functions();
  try {
    return tape.Gradients(current(), {last}, watched, {}, options);
  } catch (...) {
    ForgetNodesFrom(num_nodes);
    functions() = library;
    throw;
  }
}

Values TracingContext::CountsWithin(const Context* home) {
  Values counts;
  for (TracingContext* trace = this; trace != nullptr && trace != home; trace = trace->outer_) {
    if (trace->is_in_loop_ || trace->outer_ == nullptr) counts.push_back(trace->Count());
  }
  return counts;
}

const Value& TracingContext::Count() {
  if (count_.is_absent()) {
    count_ = is_in_loop_ ? Placeholder("iteration", {DType::kInt64, ScalarShape()})
                         : Execute(FindOp("RunCount"), {}, {})[0];
  }
  return count_;
}

void TracingContext::ForgetNodesFrom(int first) {
  if (!count_.is_absent() && EndpointOf(count_).node >= first) count_ = {};
  std::erase_if(adopted_,
                [&](const auto& entry) { return EndpointOf(entry.second).node >= first; });
  graph_.nodes_->RemoveFrom(first);
  outputs_.resize(first);
}

Endpoint TracingContext::EndpointOf(const Value& value) {
  return std::get<Endpoint>(Adopt(value).impl().payload);
}

const Values& TracingContext::OutputsOf(int node) {
  outputs_.resize(graph_.nodes_->nodes().size());
  const Types& types = graph_.nodes_->nodes()[node].outputs;
  Values& values = outputs_[node];
  while (values.size() < types.size()) {
    const int output = static_cast<int>(values.size());
    values.push_back(NewValue(handle(), types[output], Endpoint{node, output}));
  }
  return values;
}

Value TracingContext::Adopt(const Value& value) {
  const Value::Impl& impl = value.impl();
  if (impl.context() == this) return value;
  if (const auto it = adopted_.find(impl.identity); it != adopted_.end()) return it->second;

  // A tape may watch a concrete value that an outer trace has imported, and would miss a copy.
  const TracingContext* importer = outer_;
  while (importer != nullptr && !importer->adopted_.contains(impl.identity)) {
    importer = importer->outer_;
  }
  Value stand_in;
  if (!value.is_symbolic() && importer == nullptr) {
    stand_in = Embed(value);
  } else if (outer_ != nullptr) {
    captures_.push_back(outer_->Adopt(value));
    stand_in = Placeholder("captured", impl.type);
  } else {
    value.context();  // Has the better message if that trace has ended.
    Fail("this %s belongs to another trace", ToString(impl.type));
  }
  return adopted_[impl.identity] = Value(std::make_shared<const Value::Impl>(
             Value::Impl{impl.identity, handle(), impl.type, stand_in.impl().payload}));
}

Value TracingContext::Embed(const Value& concrete) {
  if (concrete.is_sparse()) {
    const auto [indices, values, dense_shape] = concrete.slices();
    const Value like = Tensor::Outline(values.dtype(), *dense_shape);
    return Execute(FindOp("MakeSlices"), {values, indices, like}, {})[0];
  }
  if (concrete.tensor().is_outline()) {
    return Execute(FindOp("Outline"), {}, PlaceholderAttributes(concrete.type()))[0];
  }
  return Execute(FindOp("Const"), {}, {{"value", concrete.tensor()}})[0];
}

Values TracingContext::Produce(const Op& op, const OpCall& call, Types types,
                               std::string_view node_name) {
  Node node{node_name.empty() ? op.name : std::string(node_name), &op, {}, {}, std::move(types)};
  FunctionLibrary library = functions();
  node.attributes = MapFunctions(call.attributes, [&](const Function& function) {
                      if (function.is_defined()) OrThrow(library.Add(function));
                      return Function::Named(function.name());
                    }).value_or(call.attributes);
  for (const Value& input : call.inputs) node.inputs.push_back(EndpointOf(input));
  functions() = std::move(library);
  return OutputsOf(graph_.nodes_->Add(std::move(node)));
}

Function Trace(const std::string& name, const Types& parameters,
               const std::function<Values(Context&, ValueSpan)>& body) {
  TracingContext context;
  const TraceScope scope(context);
  Values arguments;
  std::vector<std::string> inputs;
  for (const Type& type : parameters) {
    arguments.push_back(context.Placeholder("argument", type));
    inputs.push_back(context.NameOf(arguments.back()));
  }
  std::vector<std::string> outputs;
  for (const Value& result : body(context, arguments)) {
    if (result.is_absent()) Fail("result %d of function %s is absent", outputs.size(), Quote(name));
    outputs.push_back(context.NameOf(result));
  }
  return OrThrow(context.graph().ToFunction(name, inputs, outputs));
}

}  // namespace gradpool::autodiff
