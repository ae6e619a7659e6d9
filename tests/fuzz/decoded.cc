#include "tests/fuzz/decoded.h"

#include <set>
#include <variant>
#include <vector>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "spec/validation.h"
#include "wire/frames/gradients.h"
#include "wire/messages/messages.h"

namespace gradpool::fuzz {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

constexpr uint64_t kMostUnpacked = 1 << 20;

template <typename T>
const T* As(const Message& message) {
  return message.GetDescriptor() == T::descriptor() ? static_cast<const T*>(&message) : nullptr;
}

class Decoder {
 public:
  explicit Decoder(wire::PayloadReader& payload) : payload_(payload) {}

  std::string tensors() const { return absl::StrJoin(tensors_, ""); }

  absl::Status Visit(const Message& any) {
    if (const auto* m = As<v1::Tensor>(any)) return Keep(payload_.Get(*m));
    if (const auto* m = As<v1::Gradient>(any)) return Keep(payload_.Get(*m));
    if (const auto* m = As<v1::TensorList>(any)) return Keep(payload_.Get<NamedTensors>(*m));
    if (const auto* m = As<v1::PushRequest>(any)) return Keep(wire::DecodeGradients(*m, payload_));
    if (const auto* m = As<v1::TableRows>(any)) return Keep(wire::Decode(*m, payload_));
    if (const auto* m = As<v1::ModelState>(any)) return Keep(wire::Decode(*m, payload_));
    if (const auto* m = As<v1::ModelSpec>(any)) return Valid(wire::Decode(*m, &payload_));
    if (const auto* m = As<v1::AccumulatorSpec>(any)) return Valid(wire::Decode(*m));
    if (const auto* m = As<v1::Settings>(any)) return Valid(wire::Decode(*m));
    if (const auto* m = As<v1::AccumulatorInfo>(any)) return wire::Decode(*m).status();
    if (const auto* m = As<v1::ModelInfo>(any)) return wire::Decode(*m).status();
    if (const auto* m = As<v1::CheckpointInfo>(any)) wire::Decode(*m);
    if (const auto* m = As<v1::StepSummary>(any)) wire::Decode(*m);
    // A server reserves this much first, and so does not unpack what it has no room for.
    if (const auto* m = As<v1::AnyRequest>(any); m && wire::UnpackedBytes(*m) > kMostUnpacked) {
      return absl::ResourceExhaustedError("no room");
    }
    return VisitFields(any);
  }

 private:
  absl::Status VisitFields(const Message& message) {
    const google::protobuf::Reflection& reflection = *message.GetReflection();
    std::vector<const FieldDescriptor*> fields;
    reflection.ListFields(message, &fields);
    for (const FieldDescriptor* field : fields) {
      if (field->cpp_type() != FieldDescriptor::CPPTYPE_MESSAGE) continue;
      if (!field->is_repeated()) GP_RETURN_IF_ERROR(Visit(reflection.GetMessage(message, field)));
      for (int i = 0; field->is_repeated() && i < reflection.FieldSize(message, field); ++i) {
        GP_RETURN_IF_ERROR(Visit(reflection.GetRepeatedMessage(message, field, i)));
      }
    }
    return absl::OkStatus();
  }

  template <typename Spec>
  static absl::Status Valid(const absl::StatusOr<Spec>& spec) {
    return spec.ok() ? Validate(*spec) : spec.status();
  }

  template <typename T>
  absl::Status Keep(const absl::StatusOr<T>& decoded) {
    GP_CHECK(decoded.ok() || absl::IsInvalidArgument(decoded.status()));
    if (decoded.ok()) Add(*decoded);
    return decoded.status();
  }

  void Add(const Tensor& tensor) {
    GP_CHECK(payload_.is_preview() || !tensor.is_outline());
    if (tensor.is_outline() || tensor.size() == 0) return;
    GP_CHECK(reinterpret_cast<uintptr_t>(tensor.data()) % SizeOf(tensor.dtype()) == 0);
    tensors_.insert(
        Describe(tensor).append(reinterpret_cast<const char*>(tensor.data()), tensor.byte_size()));
  }
  void Add(const IndexedSlices& slices) {
    Add(slices.indices);
    Add(slices.values);
  }
  void Add(const Gradient& gradient) {
    std::visit([this](const auto& value) { Add(value); }, gradient);
  }
  void Add(const TableRows& rows) {
    Add(rows.ids);
    Add(rows.values);
    Add(rows.state);
  }
  void Add(const ModelState& state) {
    Add(state.variables);
    Add(state.optimizer_state);
    Add(state.tables);
  }
  template <typename Value>
  void Add(const std::map<std::string, Value>& values) {
    for (const auto& [name, value] : values) Add(value);
  }

  wire::PayloadReader& payload_;
  std::multiset<std::string> tensors_;  // Sorted, since a map's entries come in any order.
};

}  // namespace

absl::StatusOr<std::string> DecodeAll(const Message& frame, wire::PayloadReader payload) {
  Decoder decoder(payload);
  GP_RETURN_IF_ERROR(decoder.Visit(frame));
  return decoder.tensors();
}

}  // namespace gradpool::fuzz
