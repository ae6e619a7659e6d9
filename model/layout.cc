#include "model/layout.h"

#include <utility>

#include "base/status.h"
#include "base/text/text.h"
#include "spec/hyperparameters.h"
#include "tensor/kernels.h"

namespace gradpool {

bool Layout::Entry::Takes(DType other) const {
  return other == dtype || (IsFloat(dtype) && other == WideType(dtype));
}

Shape Layout::Entry::ShapeOfRows(int64_t rows) const {
  Shape result = shape;
  result.front() = rows;
  return result;
}

absl::Status Layout::Entry::Blame(const absl::Status& status) const {
  if (status.ok()) return status;
  return WithContext(status, (role == Role::kTable ? "table " : "variable ") + Quote(name));
}

Layout::Layout(std::shared_ptr<const ModelSpec> spec) : spec_(std::move(spec)) {
  std::map<std::string, std::string> owners = OwnersOf(*spec_);
  entries_.reserve(spec_->variables.size() + spec_->tables.size());
  numbers_.reserve(entries_.capacity());
  for (const auto& [name, value] : spec_->variables) {
    Role role = Role::kTrained;
    if (const auto rule = spec_->buffers.find(name); rule != spec_->buffers.end()) {
      role = rule->second == BufferRule::kAverage ? Role::kAveraged : Role::kAssigned;
    }
    size_t row_size = 1;
    for (int axis = 1; axis < value.rank(); ++axis) row_size *= value.shape()[axis];
    const auto owner = owners.find(name);
    entries_.push_back({name, role, value.dtype(), value.shape(), row_size,
                        owner == owners.end() ? "" : owner->second});
  }
  for (const auto& [name, table] : spec_->tables) {
    entries_.push_back({name, Role::kTable, table.dtype, Shape{kUnknownDim, table.dim},
                        static_cast<size_t>(table.dim), owners[name]});
  }
  for (size_t number = 0; number < size(); ++number) numbers_[entries_[number].name] = number;
}

absl::StatusOr<const Layout::Entry*> Layout::Find(const std::string& name) const {
  if (const auto found = numbers_.find(name); found != numbers_.end()) {
    return &entries_[found->second];
  }
  return InvalidArgument("there is no variable or table %s; the variables are %s and the tables %s",
                         Quote(name), QuoteKeys(spec_->variables), QuoteKeys(spec_->tables));
}

absl::StatusOr<const Layout::Entry*> Layout::FindVariable(const std::string& name) const {
  if (spec_->variables.contains(name)) return Find(name);
  return InvalidArgument("there is no variable %s; the variables are %s", Quote(name),
                         QuoteKeys(spec_->variables));
}

absl::StatusOr<const Layout::Entry*> Layout::FindTable(const std::string& name) const {
  if (spec_->tables.contains(name)) return Find(name);
  return InvalidArgument("there is no table %s; the tables are %s", Quote(name),
                         QuoteKeys(spec_->tables));
}

absl::Status CheckForm(const Tensor& tensor, DType dtype, const Shape& shape,
                       std::string_view what) {
  if (tensor.dtype() == dtype && tensor.shape() == shape) return absl::OkStatus();
  return InvalidArgument("%s must be %s%s, not %s", std::string(what), DTypeName(dtype),
                         ToString(shape), Describe(tensor));
}

absl::Status CheckFinite(const Tensor& tensor, std::string_view what) {
  if (tensor.is_outline() || kernels::AllFinite(tensor.dtype(), tensor.data(), tensor.size())) {
    return absl::OkStatus();
  }
  return InvalidArgument("there is NaN or infinity in %s, which must be finite", std::string(what));
}

}  // namespace gradpool
