#include "model/checks.h"

#include <utility>
#include <vector>

#include "base/status.h"
#include "base/text/text.h"
#include "model/optimizers/state.h"
#include "model/sizes.h"
#include "model/tables/bulk.h"
#include "spec/hyperparameters.h"

namespace gradpool {
namespace {

std::map<std::string, Rule> RulesOf(const ModelSpec& spec) {
  const HyperparametersByGroup values = HyperparametersOf(spec);
  std::map<std::string, Rule> rules;
  for (const auto& [owner, unused] : values)
    rules.emplace(owner, *OptimizerOf(spec, values, owner));
  return rules;
}

}  // namespace

ModelChecks::ModelChecks(std::shared_ptr<const ModelSpec> spec)
    : layout_(std::move(spec)), first_rules_(RulesOf(layout_.spec())) {}

const Rule* ModelChecks::RuleOf(const Layout::Entry& entry,
                                const std::map<std::string, Rule>& rules) {
  const auto found = rules.find(entry.owner);
  return entry.is_buffer() || found == rules.end() ? nullptr : &found->second;
}

Shape ModelChecks::RowsShape(const Tensor& ids, const Layout::Entry& table) {
  Shape shape = ids.shape();
  shape.push_back(table.shape.back());
  return shape;
}

absl::Status ModelChecks::CheckExport(const std::string& table, int64_t part, int64_t parts) const {
  GP_RETURN_IF_ERROR(layout_.FindTable(table).status());
  if (parts >= 1 && part >= 0 && part < parts) return absl::OkStatus();
  return InvalidArgument(
      "part is %d of %d; parts must be at least 1, and part at least 0 and below it", part, parts);
}

absl::Status ModelChecks::CheckAssign(const NamedTensors& values) const {
  for (const auto& [name, value] : values) {
    GP_ASSIGN_OR_RETURN(const Layout::Entry* entry, layout_.FindVariable(name));
    absl::Status status = CheckForm(value, entry->dtype, entry->shape, "its value");
    // A buffer may begin as infinity, as a mask or a running minimum does.
    if (status.ok() && !entry->is_buffer()) status = CheckFinite(value, "its value");
    GP_RETURN_IF_ERROR(entry->Blame(status));
  }
  return absl::OkStatus();
}

absl::Status ModelChecks::CheckEdit(const VariableEdit& edit) const {
  GP_RETURN_IF_ERROR(CheckAssign(edit.values));
  for (const auto& [name, mask] : edit.masks) {
    const auto value = edit.values.find(name);
    if (value == edit.values.end())
      return InvalidArgument("%s has a mask and no value", Quote(name));
    GP_RETURN_IF_ERROR(
        CheckForm(mask, DType::kBool, value->second.shape(), "the mask of " + Quote(name)));
  }
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> ModelChecks::CheckLookup(const NamedTensors& ids) const {
  uint64_t total = 0;
  for (const auto& [name, wanted] : ids) {
    GP_ASSIGN_OR_RETURN(const Layout::Entry* table, layout_.FindTable(name));
    if (wanted.dtype() != DType::kInt64) {
      return table->Blame(InvalidArgument("the ids must be int64, not %s", Describe(wanted)));
    }
    const absl::StatusOr<size_t> bytes = ByteSize(table->dtype, RowsShape(wanted, *table));
    GP_RETURN_IF_ERROR(table->Blame(bytes.status()));
    total = SaturatingAdd(total, *bytes);
  }
  return total;
}

absl::Status ModelChecks::CheckDelete(const std::string& table, const Tensor& ids) const {
  return CheckLookup({{table, ids}}).status();
}

absl::Status ModelChecks::CheckImport(const std::string& table, const TableRows& rows) const {
  GP_ASSIGN_OR_RETURN(const Layout::Entry* entry, layout_.FindTable(table));
  return entry->Blame(CheckRows(*entry, FirstRuleOf(*entry), rows));
}

absl::Status ModelChecks::CheckState(const ModelState& state) const {
  if (state.step < 0) return InvalidArgument("step is %d, and must be at least 0", state.step);
  GP_RETURN_IF_ERROR(CheckAssign(state.variables));
  std::vector<std::string> missing;
  for (const auto& [name, outline] : layout_.spec().variables) {
    if (!state.variables.contains(name)) missing.push_back(name);
  }
  if (!missing.empty()) {
    return InvalidArgument("the state needs every variable, and lacks %s", QuoteList(missing));
  }
  for (const auto& [name, named] : state.optimizer_state) {
    GP_ASSIGN_OR_RETURN(const Layout::Entry* entry, layout_.FindVariable(name));
    GP_RETURN_IF_ERROR(
        entry->Blame(CheckOptimizerState(FirstRuleOf(*entry), entry->dtype, entry->shape, named)));
  }
  for (const auto& [name, rows] : state.tables) GP_RETURN_IF_ERROR(CheckImport(name, rows));
  return absl::OkStatus();
}

}  // namespace gradpool
