#include "autodiff/graph/replay.h"

#include "autodiff/fail.h"
#include "autodiff/graph/handed_on.h"
#include "autodiff/types.h"
#include "base/text/text.h"
#include "gradpool/autodiff/ops.h"

namespace gradpool::autodiff {
namespace {

// Counts the functions that this thread is inside, to refuse a recursion before the stack ends.
class CallDepth {
 public:
  explicit CallDepth(std::string_view function) {
    if (depth_ >= kLimit) {
      Fail("calls are nested %d deep at function %s; is there a recursion that does not end?",
           kLimit, Quote(function));
    }
    ++depth_;
  }
  ~CallDepth() { --depth_; }
  CallDepth(const CallDepth&) = delete;
  CallDepth& operator=(const CallDepth&) = delete;

 private:
  static constexpr int kLimit = 256;
  static inline thread_local int depth_ = 0;
};

// How many times each node's outputs are read, so that they can be freed after the last.
std::vector<int> CountReaders(const FunctionBody& body) {
  std::vector<int> readers(body.nodes.nodes().size());
  for (const Node& node : body.nodes.nodes()) {
    for (const Endpoint input : node.inputs) ++readers[input.node];
  }
  for (const Endpoint output : body.outputs) ++readers[output.node];
  return readers;
}

Values ExecuteNode(Context& context, const Node& node, ValueSpan inputs,
                   const FunctionLibrary& library, std::string_view function) {
  const std::optional<Attributes> bound = BindFunctions(node.attributes, library);
  const auto execute = [&] {
    return context.Execute(*node.op, inputs, bound ? *bound : node.attributes);
  };
  // An error names the innermost node only, or a deep recursion would bury it.
  if (node.op->expand != nullptr) return execute();
  return Explained(execute, [&] {
    return "node " + Quote(node.name) + (function.empty() ? "" : " of function " + Quote(function));
  });
}

// Gives zeros to the float results that have no gradient. With `keep_sparse` a table that is only
// handed on gets none, because they would make its slices dense.
void FillWithZeros(Context& context, const Function& function, ValueSpan results,
                   GradientOptions options, Values& upstream) {
  const std::vector<int> origins =
      options.keep_sparse ? HandedOn(function) : std::vector(results.size(), kComputed);
  for (size_t i = 0; i < results.size(); ++i) {
    if (upstream[i] || !IsFloat(results[i].dtype()) || origins[i] != kComputed) continue;
    upstream[i] = ZerosLike(context.Import(OutlineOf(results[i])));
  }
}

}  // namespace

void CheckArguments(const Function& function, ValueSpan arguments) {
  const Types& parameters = function.parameters();
  if (arguments.size() != parameters.size()) {
    Fail("function %s takes %d arguments (%s), but got %d", Quote(function.name()),
         parameters.size(), Describe(parameters), arguments.size());
  }
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!Compatible(arguments[i].type(), parameters[i])) {
      Fail("argument %d of function %s is %s, expected %s", i, Quote(function.name()),
           ToString(arguments[i].type()), ToString(parameters[i]));
    }
  }
}

Value InLayout(Context& context, const Value& value, Layout layout) {
  Value imported = context.Import(value);
  if (value.type().layout == layout) return imported;
  if (layout == Layout::kHistory) Fail("%s is not a loop's history", ToString(value.type()));
  return layout == Layout::kSparse ? ToSlices(imported) : ToDense(imported);
}

Values Replay(Context& context, const FunctionBody& body, const FunctionLibrary& library,
              std::string_view name, ValueSpan arguments) {
  const CallDepth depth(name);
  const std::vector<Node>& nodes = body.nodes.nodes();
  std::vector<Values> outputs(nodes.size());
  std::vector<int> readers = CountReaders(body);
  const auto read = [&](absl::Span<const Endpoint> endpoints) {
    Values values;
    for (const auto [node, output] : endpoints) {
      // A user's op may infer other outputs from concrete inputs than it did from symbolic ones.
      if (output >= std::ssize(outputs[node])) {
        Fail("node %s no longer has an output %d", Quote(nodes[node].name), output);
      }
      values.push_back(outputs[node][output]);
      if (--readers[node] == 0) outputs[node].clear();
    }
    return values;
  };
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (i >= arguments.size()) {
      outputs[i] = ExecuteNode(context, nodes[i], read(nodes[i].inputs), library, name);
    } else if (readers[i] > 0) {
      outputs[i] = {InLayout(context, arguments[i], body.parameters[i].layout)};
    }
  }
  return read(body.outputs);
}

Values Inline(Context& context, const Function& function, ValueSpan arguments) {
  CheckArguments(function, arguments);
  return Replay(context.current(), function.body(), function.library(), function.name(), arguments);
}

Values Differentiate(Context& context, const Function& function, ValueSpan arguments,
                     const GradientRequest& request, Unused unused) {
  const CallDepth depth(function.name());
  Tape tape(context);
  Values sources(arguments.begin(), arguments.end());
  for (size_t i = 0; i < sources.size(); ++i) {
    if (!request.needed[i]) continue;
    // One value can be two arguments, and each has a gradient of its own.
    sources[i] = Identity(context.Import(sources[i]));
    tape.Watch(sources[i]);
  }
  const Function bound = Bind(function, context.current().functions());
  const Values results = Inline(context, bound, sources);
  Values upstream(request.upstream.begin(), request.upstream.end());
  if (unused == Unused::kGetsZeros)
    FillWithZeros(context, bound, results, request.options, upstream);
  return tape.Gradients(context, results, sources, upstream, request.options);
}

}  // namespace gradpool::autodiff
