// From graphs to protobuf. The messages have no maps, so the bytes are deterministic.
#include "autodiff/graph/encode.h"

#include <limits>

#include "autodiff/fail.h"
#include "autodiff/names.h"
#include "gradpool/autodiff/graph.h"
#include "gradpool/v1/graph.pb.h"

namespace gradpool::autodiff {
namespace {

using Message = v1::NodeAttribute;

v1::DataType ToProto(DType dtype) { return static_cast<v1::DataType>(dtype); }

void Write(const Shape& shape, v1::Shape& out) {
  out.mutable_dims()->Add(shape.begin(), shape.end());
}

void Write(const PartialShape& shape, Message::PartialShape& out) {
  if (shape.has_rank()) Write(shape.dims(), *out.mutable_known());
}

const std::string& NameOf(const Function& function) {
  CheckName("function", function.name());
  return function.name();
}

// An overload for each kind of attribute.
struct AttributeWriter {
  void operator()(const std::string& text) const { out.set_string_value(text); }
  void operator()(int64_t number) const { out.set_int_value(number); }
  void operator()(double number) const { out.set_float_value(number); }
  void operator()(bool flag) const { out.set_bool_value(flag); }
  void operator()(DType dtype) const { out.set_type(ToProto(dtype)); }
  void operator()(const PartialShape& shape) const { Write(shape, *out.mutable_shape()); }
  void operator()(const Function& function) const { out.set_function(NameOf(function)); }

  void operator()(const Tensor& tensor) const {
    if (tensor.is_outline()) Fail("attribute %s has a shape but no elements", Quote(out.name()));
    v1::Tensor& message = *out.mutable_tensor();
    message.set_dtype(ToProto(tensor.dtype()));
    message.mutable_shape()->Add(tensor.shape().begin(), tensor.shape().end());
    const auto* bytes = reinterpret_cast<const char*>(tensor.data());
    message.mutable_data()->assign(bytes, bytes + tensor.byte_size());
  }

  void operator()(const std::vector<std::string>& list) const {
    out.mutable_strings()->mutable_values()->Add(list.begin(), list.end());
  }
  void operator()(const Ints& list) const {
    out.mutable_ints()->mutable_values()->Add(list.begin(), list.end());
  }
  void operator()(const std::vector<double>& list) const {
    out.mutable_floats()->mutable_values()->Add(list.begin(), list.end());
  }
  void operator()(const std::vector<bool>& list) const {
    auto& message = *out.mutable_bools();
    for (const bool flag : list) message.add_values(flag);
  }
  void operator()(const std::vector<DType>& list) const {
    auto& message = *out.mutable_types();
    for (const DType dtype : list) message.add_values(ToProto(dtype));
  }
  void operator()(const std::vector<PartialShape>& list) const {
    auto& message = *out.mutable_shapes();
    for (const PartialShape& shape : list) Write(shape, *message.add_values());
  }
  void operator()(const std::vector<Function>& list) const {
    auto& message = *out.mutable_functions();
    for (const Function& function : list) message.add_values(NameOf(function));
  }

  Message& out;
};

void Write(const NodeList& list, size_t first,
           google::protobuf::RepeatedPtrField<v1::GraphNode>& out) {
  for (const Node& node : absl::MakeConstSpan(list.nodes()).subspan(first)) {
    v1::GraphNode& message = *out.Add();
    message.set_name(node.name);
    message.set_op(node.op->name);
    for (const Endpoint input : node.inputs) message.add_inputs(list.NameOf(input));
    for (const auto& [name, value] : node.attributes.entries()) {
      CheckName("attribute", name);
      Message& attribute = *message.add_attributes();
      attribute.set_name(name);
      std::visit(AttributeWriter{attribute}, value);
    }
  }
}

void Write(const std::string& name, const Type& type, v1::GraphFunction::Port& out) {
  out.set_name(name);
  out.mutable_type()->set_dtype(ToProto(type.dtype));
  out.mutable_type()->set_layout(static_cast<v1::ValueType::Layout>(type.layout));
  if (type.shape.has_rank()) Write(type.shape.dims(), *out.mutable_type()->mutable_shape());
}

void Write(const FunctionBody& body, v1::GraphFunction& out) {
  for (size_t i = 0; i < body.parameters.size(); ++i) {
    Write(body.nodes.nodes()[i].name, body.parameters[i], *out.add_parameters());
  }
  Write(body.nodes, body.parameters.size(), *out.mutable_nodes());
  for (size_t i = 0; i < body.results.size(); ++i) {
    Write(body.nodes.NameOf(body.outputs[i]), body.results[i], *out.add_results());
  }
}

std::string BytesOf(const google::protobuf::MessageLite& message) {
  const size_t size = message.ByteSizeLong();
  if (size > std::numeric_limits<int>::max()) {
    Fail("the graph takes %s, and the limit is 2 GiB; feed large tensors to placeholders",
         FormatBytes(size));
  }
  return message.SerializeAsString();
}

}  // namespace

std::string Encode(const FunctionBody& body) {
  v1::GraphFunction message;
  Write(body, message);
  return BytesOf(message);
}

absl::StatusOr<std::string> Graph::Serialize() const {
  return Try([&] {
    v1::Graph message;
    message.set_format_version(kGraphFormatVersion);
    Write(*nodes_, 0, *message.mutable_nodes());
    for (const std::string& name : functions_.names()) {
      v1::GraphFunction& function = *message.add_functions();
      function.set_name(name);
      Write(functions_.Find(name)->body(), function);
    }
    for (const auto& [function, gradient] : functions_.gradients()) {
      v1::GradientPair& pair = *message.add_gradients();
      pair.set_function(function);
      pair.set_gradient(gradient);
    }
    return BytesOf(message);
  });
}

}  // namespace gradpool::autodiff
