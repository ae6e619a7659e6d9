// From protobuf to graphs. Every node is traced anew, so it passes the checks that any node does.
#include <algorithm>
#include <limits>

#include "autodiff/fail.h"
#include "autodiff/graph/encode.h"
#include "autodiff/names.h"
#include "autodiff/types.h"
#include "gradpool/autodiff/graph.h"
#include "gradpool/v1/graph.pb.h"

namespace gradpool::autodiff {
namespace {

using Message = v1::NodeAttribute;
using NodeMessages = google::protobuf::RepeatedPtrField<v1::GraphNode>;

DType ReadDType(int number) {
  if (number == v1::DATA_TYPE_UNSPECIFIED || !v1::DataType_IsValid(number)) {
    Fail("%d is not a dtype", number);
  }
  return static_cast<DType>(number);
}

Shape ReadDims(const v1::Shape& shape) { return {shape.dims().begin(), shape.dims().end()}; }

PartialShape ReadShape(const Message::PartialShape& shape) {
  return shape.has_known() ? ReadDims(shape.known()) : PartialShape();
}

Tensor ReadTensor(const v1::Tensor& message) {
  const DType dtype = ReadDType(message.dtype());
  const Shape shape(message.shape().begin(), message.shape().end());
  const std::string& data = message.data();
  const size_t size = OrThrow(ByteSize(dtype, shape));
  if (data.size() != size) {
    Fail("a tensor %s%s has %d bytes, expected %d", DTypeName(dtype), ToString(shape), data.size(),
         size);
  }
  if (dtype == DType::kBool && std::ranges::any_of(data, [](unsigned char c) { return c > 1; })) {
    Fail("a bool tensor has a byte that is neither 0 nor 1");
  }
  Tensor tensor = Tensor::Uninitialized(dtype, shape);
  std::ranges::copy(data, reinterpret_cast<char*>(tensor.mutable_data()));
  return tensor;
}

Function ReadFunction(const std::string& name) {
  CheckName("function", name);
  return Function::Named(name);
}

template <typename List, typename Read = std::identity>
auto ReadList(const List& list, Read read = {}) {
  std::vector<std::decay_t<decltype(read(list.values(0)))>> values;
  for (const auto& value : list.values()) values.push_back(read(value));
  return values;
}

Attribute ReadAttribute(const Message& message) {
  switch (message.value_case()) {
    case Message::kStringValue:
      return message.string_value();
    case Message::kIntValue:
      return message.int_value();
    case Message::kFloatValue:
      return message.float_value();
    case Message::kBoolValue:
      return message.bool_value();
    case Message::kType:
      return ReadDType(message.type());
    case Message::kShape:
      return ReadShape(message.shape());
    case Message::kFunction:
      return ReadFunction(message.function());
    case Message::kTensor:
      return ReadTensor(message.tensor());
    case Message::kStrings:
      return ReadList(message.strings());
    case Message::kInts:
      return ReadList(message.ints());
    case Message::kFloats:
      return ReadList(message.floats());
    case Message::kBools:
      return ReadList(message.bools());
    case Message::kTypes:
      return ReadList(message.types(), ReadDType);
    case Message::kShapes:
      return ReadList(message.shapes(), ReadShape);
    case Message::kFunctions:
      return ReadList(message.functions(), ReadFunction);
    case Message::VALUE_NOT_SET:
      break;
  }
  Fail("attribute %s has no value", Quote(message.name()));
}

Types ReadTypes(const google::protobuf::RepeatedPtrField<v1::GraphFunction::Port>& ports) {
  Types types;
  for (const auto& port : ports) {
    const v1::ValueType& message = port.type();
    if (!v1::ValueType::Layout_IsValid(message.layout())) {
      Fail("%d is not a layout", static_cast<int>(message.layout()));
    }
    types.push_back({ReadDType(message.dtype()),
                     message.has_shape() ? ReadDims(message.shape()) : PartialShape(),
                     static_cast<Layout>(message.layout())});
    CheckType(types.back());
  }
  return types;
}

// Throws if the node has had to take another name than `name`.
void RequireNewestIsNamed(const TracingContext& context, const std::string& name) {
  CheckName("node", name);
  if (context.graph().node_list().nodes().back().name != name) {
    Fail("two nodes are named %s", Quote(name));
  }
}

void AddNode(TracingContext& context, const v1::GraphNode& node) {
  Values inputs;
  for (const std::string& input : node.inputs()) inputs.push_back(context.Find(input));
  Attributes attributes;
  for (const Message& attribute : node.attributes()) {
    if (attributes.Find(attribute.name()))
      Fail("attribute %s is given twice", Quote(attribute.name()));
    CheckName("attribute", attribute.name());
    attributes.Set(attribute.name(), ReadAttribute(attribute));
  }
  // Format 1 allows attributes that the op does not read, so stored graphs may have them.
  const Op& op = FindOp(node.op());
  context.Execute(op, inputs, WithDefaults(op, std::move(attributes)), node.name());
  RequireNewestIsNamed(context, node.name());
}

// Adds each node after its inputs, and otherwise in the order given. The search keeps its own
// stack, since a chain of nodes can be longer than the thread's.
void AddNodes(TracingContext& context, const NodeMessages& nodes) {
  enum State : uint8_t { kWaiting, kOnPath, kAdded };
  absl::flat_hash_map<std::string_view, int> by_name;
  for (int i = 0; i < nodes.size(); ++i) by_name.emplace(nodes[i].name(), i);
  std::vector<State> states(nodes.size(), kWaiting);
  struct Visit {
    int node;
    int next_input = 0;
  };
  std::vector<Visit> path;
  const auto enter = [&](int index) {
    if (states[index] == kOnPath)
      Fail("there is a cycle through node %s", Quote(nodes[index].name()));
    if (states[index] == kAdded) return;
    states[index] = kOnPath;
    path.push_back({index});
  };
  for (int root = 0; root < nodes.size(); ++root) {
    for (enter(root); !path.empty();) {
      const v1::GraphNode& node = nodes[path.back().node];
      if (path.back().next_input < node.inputs_size()) {
        const auto input = by_name.find(OutputName(node.inputs(path.back().next_input++)).node);
        if (input != by_name.end()) enter(input->second);
        continue;
      }
      Explained([&] { AddNode(context, node); }, [&] { return "node " + Quote(node.name()); });
      states[path.back().node] = kAdded;
      path.pop_back();
    }
  }
}

// Gives `body`, which so far has only its declared types, its nodes.
void FillBody(const v1::GraphFunction& message, const FunctionLibrary& library,
              FunctionBody& body) {
  TracingContext context;
  context.functions() = library;
  const NodeList& nodes = context.graph().node_list();
  std::vector<Endpoint> inputs;
  for (const auto& parameter : message.parameters()) {
    context.Placeholder(parameter.name(), body.parameters[inputs.size()]);
    RequireNewestIsNamed(context, parameter.name());
    inputs.push_back(nodes.Find(parameter.name()));
  }
  AddNodes(context, message.nodes());
  std::vector<Endpoint> outputs;
  for (const auto& result : message.results()) {
    const Type& declared = body.results[outputs.size()];
    outputs.push_back(nodes.Find(result.name()));
    const Type& actual = nodes.TypeOf(outputs.back());
    if (!Compatible(actual, declared) || actual.layout != declared.layout) {
      Fail("result %s is %s, but is declared as %s", Quote(result.name()), ToString(actual),
           ToString(declared));
    }
  }
  // It keeps the declared types, or a caller's would depend on which of the two was read first.
  FunctionBody filled = Extract(nodes, inputs, outputs);
  filled.results = body.results;
  body = std::move(filled);
}

// Declares all the functions before it reads any body, since they can call each other.
FunctionLibrary ReadLibrary(const v1::Graph& graph) {
  FunctionLibrary library;
  LibraryEditor editor(library);
  std::vector<std::shared_ptr<FunctionBody>> bodies;
  const auto for_each_function = [&](auto visit) {
    for (int i = 0; i < graph.functions_size(); ++i) {
      const v1::GraphFunction& function = graph.functions(i);
      Explained([&] { visit(function, i); }, [&] { return "function " + Quote(function.name()); });
    }
  };
  for_each_function([&](const v1::GraphFunction& function, int /*index*/) {
    if (library.Find(function.name())) Fail("it is defined twice");
    bodies.push_back(std::make_shared<FunctionBody>(
        FunctionBody{ReadTypes(function.parameters()), ReadTypes(function.results())}));
    editor.Put(function.name(), bodies.back());
  });
  for (const v1::GradientPair& pair : graph.gradients()) {
    if (!library.Find(pair.function()) || !library.Find(pair.gradient())) {
      Fail("%s is given as the gradient of %s, but they are not both defined",
           Quote(pair.gradient()), Quote(pair.function()));
    }
    editor.Link(pair.function(), pair.gradient());
  }
  for_each_function([&](const v1::GraphFunction& function, int index) {
    FillBody(function, library, *bodies[index]);
  });
  return library;
}

Graph ReadGraph(std::string_view bytes) {
  v1::Graph message;
  if (bytes.size() > std::numeric_limits<int>::max() ||
      !message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size())) ||
      message.format_version() == 0) {
    Fail("these %d bytes are not a gradpool.v1.Graph", bytes.size());
  }
  if (message.format_version() > kGraphFormatVersion) {
    Fail("it is in format %d, and this gradpool reads formats up to %d", message.format_version(),
         kGraphFormatVersion);
  }
  TracingContext context;
  context.functions() = ReadLibrary(message);
  AddNodes(context, message.nodes());
  return context.graph();
}

}  // namespace

absl::StatusOr<Graph> Graph::Parse(std::string_view bytes) {
  absl::StatusOr<Graph> graph = Try([&] { return ReadGraph(bytes); });
  if (graph.ok() || absl::IsResourceExhausted(graph.status())) return graph;
  return InvalidArgument("cannot load the graph: %s", graph.status().message());
}

}  // namespace gradpool::autodiff
