#include "spec/forms.h"

#include <algorithm>
#include <optional>
#include <string_view>

#include "base/status.h"
#include "base/text/text.h"
#include "spec/validation.h"

namespace gradpool {
namespace {

struct FormType {
  std::string_view name;
  size_t bytes;
  std::optional<DType> dtype;  // If a tensor can have it.
};

constexpr FormType kTypes[] = {{"BOOL", 1, DType::kBool},
                               {"U8", 1},
                               {"I8", 1},
                               {"F8_E4M3", 1},
                               {"F8_E5M2", 1},
                               {"F8_E8M0", 1},
                               {"F8_E4M3FNUZ", 1},
                               {"F8_E5M2FNUZ", 1},
                               {"U16", 2},
                               {"I16", 2},
                               {"F16", 2, DType::kFloat16},
                               {"BF16", 2, DType::kBFloat16},
                               {"U32", 4},
                               {"I32", 4, DType::kInt32},
                               {"F32", 4, DType::kFloat32},
                               {"U64", 8},
                               {"I64", 8, DType::kInt64},
                               {"F64", 8, DType::kFloat64},
                               {"C64", 8}};

// About what a node of a tree takes.
constexpr size_t kEntryBytes = 128;

const FormType* TypeOf(const Form& form) {
  const auto* found = std::ranges::find(kTypes, form.dtype, &FormType::name);
  return found == std::end(kTypes) ? nullptr : found;
}

absl::Status ValidateExport(const ExportedKey& wanted, const NamedTensors& variables) {
  const auto variable = variables.find(wanted.variable);
  if (variable == variables.end()) {
    return InvalidArgument("there is no variable %s", Quote(wanted.variable));
  }
  if (!wanted.form) return absl::OkStatus();
  GP_ASSIGN_OR_RETURN(const uint64_t bytes, ByteSize(*wanted.form));
  if (bytes <= variable->second.byte_size()) return absl::OkStatus();
  return InvalidArgument("its form has %d bytes, and its variable only %d", bytes,
                         variable->second.byte_size());
}

absl::Status ValidateExtra(const Extra& extra) {
  if (!extra.kind.empty()) GP_RETURN_IF_ERROR(ValidateName(extra.kind, "its kind"));
  if (!extra.form) return absl::OkStatus();
  GP_ASSIGN_OR_RETURN(const uint64_t bytes, ByteSize(*extra.form));
  if (bytes == extra.data.size()) return absl::OkStatus();
  return InvalidArgument("it has %d bytes, and its form has %d", extra.data.size(), bytes);
}

size_t BytesOf(const Extras::value_type& entry) {
  return kEntryBytes + entry.first.size() + entry.second.kind.size() + entry.second.data.size();
}

}  // namespace

absl::StatusOr<uint64_t> ByteSize(const Form& form) {
  const FormType* type = TypeOf(form);
  if (type == nullptr) return InvalidArgument("safetensors has no dtype %s", Quote(form.dtype));
  GP_ASSIGN_OR_RETURN(const size_t widest, ByteSize(DType::kInt64, form.shape));
  return widest / sizeof(int64_t) * type->bytes;
}

size_t ElementBytes(const Form& form) { return TypeOf(form)->bytes; }

Form FormOf(const Tensor& tensor) {
  return {std::string(std::ranges::find(kTypes, tensor.dtype(), &FormType::dtype)->name),
          tensor.shape()};
}

absl::Status ValidateExports(const ModelSpec& spec) {
  for (const auto& [key, wanted] : spec.exports) {
    GP_RETURN_IF_ERROR(ValidateName(key, "an export's key"));
    GP_RETURN_IF_ERROR(WithContext(ValidateExport(wanted, spec.variables), "export " + Quote(key)));
  }
  return absl::OkStatus();
}

absl::Status ValidateExtras(const Extras& changes, const Extras& current) {
  if (changes.empty()) return absl::OkStatus();
  size_t bytes = 0;
  for (const auto& entry : current) bytes += changes.contains(entry.first) ? 0 : BytesOf(entry);
  for (const auto& entry : changes) {
    GP_RETURN_IF_ERROR(ValidateName(entry.first, "an extra's name"));
    GP_RETURN_IF_ERROR(WithContext(ValidateExtra(entry.second), "extra " + Quote(entry.first)));
    bytes += BytesOf(entry);
  }
  if (bytes <= kMaxExtrasBytes) return absl::OkStatus();
  const auto largest = std::ranges::max_element(changes, {}, BytesOf);
  return Failure(absl::StatusCode::kResourceExhausted,
                 "with %s, which has %s, the model's extras would have more than the %s that are "
                 "allowed. Make it a variable, by giving it its shape before the model is created",
                 Quote(largest->first), FormatBytes(largest->second.data.size()),
                 FormatBytes(kMaxExtrasBytes));
}

}  // namespace gradpool
