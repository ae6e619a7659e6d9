#include "spec/hyperparameters.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "base/text/text.h"
#include "spec/optimizer_kinds.h"
#include "spec/optimizers.h"

namespace gradpool {

const std::optional<Optimizer>& Declared(const ModelSpec& spec, const std::string& owner) {
  const auto table = spec.tables.find(owner);
  const bool own = table != spec.tables.end() && table->second.optimizer;
  return own ? table->second.optimizer : spec.optimizer;
}

namespace {

absl::Status InOwner(const absl::Status& status, const ModelSpec& spec, const std::string& owner) {
  if (status.ok() || owner.empty()) return status;
  return WithContext(status, (spec.groups.contains(owner) ? "group " : "table ") + Quote(owner));
}

bool GovernsATable(const ModelSpec& spec, const std::string& owner) {
  if (spec.tables.empty()) return false;
  return std::ranges::any_of(OwnersOf(spec), [&](const auto& entry) {
    return entry.second == owner && spec.tables.contains(entry.first);
  });
}

// Refuses the changes that would alter what state the optimizer keeps.
absl::Status CheckFixedValues(const ModelSpec& spec, const std::string& owner,
                              const Optimizer& before, const Optimizer& after) {
  for (const auto& [name, old_value] : before.hyperparameters) {
    const double value = after.hyperparameters.at(name);
    if (value == old_value) continue;
    if (FindOptimizer(before.kind)->Find(name)->is_fixed) {
      return InvalidArgument("%s is fixed at creation: it is %g, and cannot become %g", name,
                             old_value, value);
    }
    if (name == "momentum" && (old_value == 0 || value == 0) && GovernsATable(spec, owner)) {
      return InvalidArgument(
          "whether a table has momentum is fixed at creation: it is %g, and cannot become %g",
          old_value, value);
    }
  }
  return absl::OkStatus();
}

}  // namespace

HyperparametersByGroup HyperparametersOf(const ModelSpec& spec) {
  HyperparametersByGroup values;
  if (spec.optimizer) values[""] = WithDefaults(*spec.optimizer);
  for (const auto& [name, group] : spec.groups) values[name] = group.hyperparameters;
  for (const auto& [name, table] : spec.tables) {
    if (table.optimizer) values[name] = WithDefaults(*table.optimizer);
  }
  return values;
}

absl::StatusOr<HyperparametersByGroup> ChangeHyperparameters(
    const ModelSpec& spec, HyperparametersByGroup current, const HyperparametersByGroup& changes) {
  HyperparametersByGroup changed = current;
  for (const auto& [owner, values] : changes) {
    if (owner.empty() && values.empty()) continue;
    const auto target = changed.find(owner);
    if (target == changed.end()) {
      if (owner.empty()) return InvalidArgument("there is no optimizer to take hyperparameters");
      current.erase("");
      return InvalidArgument(
          "%s is neither a group nor a table with its own optimizer; those are %s", Quote(owner),
          QuoteKeys(current));
    }
    for (const auto& [name, value] : values) target->second[name] = value;
  }
  if (changed == current) return changed;
  // A change to the model's own values reaches the groups that inherit them.
  for (const auto& [owner, values] : changed) {
    const Optimizer before = *OptimizerOf(spec, current, owner);
    const Optimizer after = *OptimizerOf(spec, changed, owner);
    absl::Status status = ValidateOptimizer(after);
    status.Update(CheckFixedValues(spec, owner, before, after));
    GP_RETURN_IF_ERROR(InOwner(status, spec, owner));
  }
  return changed;
}

void PutHyperparameters(const HyperparametersByGroup& values, ModelSpec& spec) {
  const auto put = [&](const std::string& owner, Hyperparameters& target) {
    if (const auto found = values.find(owner); found != values.end()) target = found->second;
  };
  if (spec.optimizer) put("", spec.optimizer->hyperparameters);
  for (auto& [name, group] : spec.groups) put(name, group.hyperparameters);
  for (auto& [name, table] : spec.tables) {
    if (table.optimizer) put(name, table.optimizer->hyperparameters);
  }
}

absl::Status ValidateOptimizers(const ModelSpec& spec) {
  if (!spec.optimizer && !spec.groups.empty()) {
    return InvalidArgument(
        "groups override an optimizer's values, and there is no optimizer for %s",
        QuoteKeys(spec.groups));
  }
  const HyperparametersByGroup values = HyperparametersOf(spec);
  for (const auto& [owner, unused] : values) {
    GP_RETURN_IF_ERROR(InOwner(ValidateOptimizer(*OptimizerOf(spec, values, owner)), spec, owner));
  }
  return absl::OkStatus();
}

std::map<std::string, std::string> OwnersOf(const ModelSpec& spec) {
  std::map<std::string, std::string> owners;
  for (const auto& [name, table] : spec.tables) owners[name] = table.optimizer ? name : "";
  for (const auto& [name, group] : spec.groups) {
    for (const std::string& member : group.variables) owners[member] = name;
  }
  return owners;
}

std::optional<Optimizer> OptimizerOf(const ModelSpec& spec, const HyperparametersByGroup& values,
                                     const std::string& owner) {
  std::optional<Optimizer> optimizer = Declared(spec, owner);
  if (!optimizer) return optimizer;
  optimizer->hyperparameters = WithDefaults(*optimizer);
  const auto override_with = [&](const std::string& key) {
    const auto found = values.find(key);
    if (found == values.end()) return;
    for (const auto& [name, value] : found->second) optimizer->hyperparameters[name] = value;
  };
  if (spec.groups.contains(owner)) override_with("");
  override_with(owner);
  return optimizer;
}

}  // namespace gradpool
