#include "gradpool/autodiff/operation.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "autodiff/fail.h"
#include "autodiff/op.h"
#include "base/text/text.h"

namespace gradpool::autodiff {
namespace {

bool IsCpu(std::string_view device) {
  constexpr std::string_view kSpellings[] = {"", "cpu", "cpu:0", "/cpu:0", "/device:cpu:0"};
  return std::ranges::count(kSpellings, absl::AsciiStrToLower(std::string(device))) > 0;
}

void RequireKnown(const Op& op, const Attributes& given) {
  if (op.takes_any_attribute) return;
  for (const auto& [name, value] : given.entries()) {
    if (std::ranges::count(op.attributes, name, &AttributeDefinition::name) > 0) continue;
    const std::string known = absl::StrJoin(
        op.attributes, ", ", [](std::string* out, const auto& one) { *out += Quote(one.name); });
    Fail("op %s has no attribute %s; it takes %s", Quote(op.name), Quote(name),
         known.empty() ? "none" : known);
  }
}

}  // namespace

Operation& Operation::Reset(std::string_view op, std::string_view device) {
  const Op& found = FindOp(op);
  if (!IsCpu(device)) {
    Fail("op %s cannot run on device %s; the only device is \"CPU\"", Quote(op), Quote(device));
  }
  *this = Operation(*context_);
  op_ = &found;
  return *this;
}

Operation& Operation::AddInput(Value input) {
  inputs_.push_back(std::move(input));
  return *this;
}

Operation& Operation::AddInputList(ValueSpan inputs) {
  inputs_.insert(inputs_.end(), inputs.begin(), inputs.end());
  return *this;
}

Operation& Operation::SetAttribute(std::string name, Attribute value) {
  attributes_.Set(std::move(name), std::move(value));
  return *this;
}

Operation& Operation::SetNodeName(std::string name) {
  node_name_ = std::move(name);
  return *this;
}

Values Operation::Execute() const {
  if (op_ == nullptr) Fail("this operation has no op; call Reset first");
  RequireKnown(*op_, attributes_);
  return context_->current().Execute(*op_, inputs_, WithDefaults(*op_, attributes_), node_name_);
}

}  // namespace gradpool::autodiff
