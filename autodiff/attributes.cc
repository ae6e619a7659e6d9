#include "gradpool/autodiff/attributes.h"

#include <algorithm>

#include "autodiff/fail.h"
#include "base/text/text.h"

namespace gradpool::autodiff {
namespace {

constexpr const char* kKindNames[] = {
    "string",        "int",          "float",        "bool",           "type",
    "shape",         "function",     "tensor",       "list of string", "list of int",
    "list of float", "list of bool", "list of type", "list of shape",  "list of function"};
static_assert(std::size(kKindNames) == std::variant_size_v<Attribute>);

void Put(std::vector<Attributes::Entry>& entries, Attributes::Entry entry) {
  const auto place = std::ranges::lower_bound(entries, entry.first, {}, &Attributes::Entry::first);
  if (place != entries.end() && place->first == entry.first) {
    *place = std::move(entry);
  } else {
    entries.insert(place, std::move(entry));
  }
}

}  // namespace

const char* KindName(const Attribute& attribute) { return kKindNames[attribute.index()]; }

Attributes::Attributes(std::initializer_list<Entry> entries) {
  auto sorted = std::make_shared<std::vector<Entry>>();
  sorted->reserve(entries.size());
  for (const Entry& entry : entries) Put(*sorted, entry);
  entries_ = std::move(sorted);
}

void Attributes::Set(std::string name, Attribute value) {
  auto changed = std::make_shared<std::vector<Entry>>(entries().begin(), entries().end());
  Put(*changed, {std::move(name), std::move(value)});
  entries_ = std::move(changed);
}

const Attribute* Attributes::Find(std::string_view name) const {
  for (const Entry& entry : entries()) {
    if (entry.first == name) return &entry.second;
  }
  return nullptr;
}

absl::Span<const Attributes::Entry> Attributes::entries() const {
  return entries_ ? absl::MakeConstSpan(*entries_) : absl::Span<const Entry>();
}

void Attributes::Mismatch(std::string_view name, const Attribute* found, size_t kind) {
  if (found == nullptr) Fail("attribute %s (%s) is missing", Quote(name), kKindNames[kind]);
  Fail("attribute %s is of kind %s, expected %s", Quote(name), KindName(*found), kKindNames[kind]);
}

}  // namespace gradpool::autodiff
