#include "spec/comparison.h"

#include <algorithm>
#include <map>
#include <optional>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/text/text.h"
#include "spec/hyperparameters.h"
#include "spec/settings.h"
#include "spec/validation.h"

namespace gradpool {
namespace {

std::string Show(int64_t value) { return absl::StrCat(value); }
std::string Show(double value) { return absl::StrFormat("%.12g", value); }
std::string Show(bool value) { return value ? "true" : "false"; }
std::string Show(absl::Duration value) { return absl::FormatDuration(value); }
std::string Show(Reduction value) { return value == Reduction::kMean ? "mean" : "sum"; }

template <typename T>
std::string Show(const std::optional<T>& value) {
  return value ? Show(*value) : "none";
}

std::string Show(const Schedule& schedule) {
  if (schedule == Schedule{}) return "none";
  std::string warmup = absl::StrFormat("%d steps of warm-up", schedule.warmup_steps);
  if (schedule.decay == Schedule::Decay::kNone) return warmup;
  return absl::StrFormat("%s, then %s decay by %s in %d steps", warmup,
                         schedule.decay == Schedule::Decay::kStep ? "step" : "cosine",
                         Show(schedule.factor), schedule.decay_steps);
}

std::string KindOf(const std::optional<Optimizer>& optimizer) {
  return optimizer ? OptimizerName(optimizer->kind) : "none";
}

// A definition in words, as values by subject: "the optimizer" is "Adam".
using Facts = std::map<std::string, std::string>;

// Quote shortens, so that two long names could otherwise make one subject.
std::string Subject(const char* noun, const std::string& name) {
  const std::string quoted = Quote(name);
  if (quoted == '"' + name + '"') return absl::StrCat(noun, " ", quoted);
  return absl::StrFormat("%s %s (#%x)", noun, quoted, std::hash<std::string>()(name));
}

Facts Structure(const ModelSpec& spec) {
  Facts facts = {{"the optimizer", KindOf(spec.optimizer)}};
  for (const auto& [name, value] : spec.variables) {
    std::string& fact = facts[Subject("variable", name)];
    fact = absl::StrCat(DTypeName(value.dtype()), "[", absl::StrJoin(value.shape(), ", "), "]");
    if (const auto rule = spec.buffers.find(name); rule != spec.buffers.end()) {
      fact += rule->second == BufferRule::kAverage ? " (averaged buffer)" : " (assigned buffer)";
    }
  }
  for (const auto& [name, table] : spec.tables) {
    std::string& fact = facts[Subject("table", name)];
    fact = absl::StrCat(DTypeName(table.dtype), " of dim ", table.dim);
    if (table.optimizer) fact += " with its own " + KindOf(table.optimizer);
  }
  for (const auto& [name, group] : spec.groups) {
    facts[Subject("group", name)] = "present";
    for (const std::string& member : group.variables) {
      facts[Subject("the group of", member)] = Subject("group", name);
    }
  }
  return facts;
}

// A table that is given no seed takes any.
void AddTableOptions(const std::string& subject, const Table& table, const Table& other,
                     Facts& facts) {
  using enum Table::Init;
  facts["init of " + subject] = table.init == kNormal    ? "normal"
                                : table.init == kUniform ? "uniform"
                                                         : "zeros";
  facts["init_scale of " + subject] = Show(table.init_scale);
  if (table.seed && other.seed) facts["seed of " + subject] = absl::StrCat(*table.seed);
  facts["admit_after of " + subject] = Show(table.admit_after);
  facts["evict_after of " + subject] = Show(table.evict_after);
  facts["max_rows of " + subject] = Show(table.max_rows);
  facts["expire_after of " + subject] = Show(table.expire_after);
  if (table.optimizer) facts["the schedule of " + subject] = Show(table.optimizer->schedule);
}

// Where only a group of `other` has a value, the group here has that of its model.
Facts HyperparameterFacts(const ModelSpec& spec, HyperparametersByGroup hyperparameters,
                          const HyperparametersByGroup& other) {
  for (const auto& [group, values] : other) {
    if (!spec.groups.contains(group)) continue;
    for (const auto& [name, inherited] : hyperparameters[""]) {
      if (values.contains(name)) hyperparameters[group].try_emplace(name, inherited);
    }
  }
  Facts facts;
  for (const auto& [owner, values] : hyperparameters) {
    const char* noun = spec.groups.contains(owner) ? " of group" : " of table";
    const std::string whose = owner.empty() ? "" : Subject(noun, owner);
    for (const auto& [name, value] : values) facts[name + whose] = Show(value);
  }
  return facts;
}

Facts Options(const ModelSpec& spec, const ModelSpec& other) {
  Facts facts = {{"reduction", Show(spec.reduction)}, {"deterministic", Show(spec.deterministic)}};
  ForEachSetting([&]<typename T>(const Setting<T>& setting) {
    const std::optional<ValueTypeOf<T>> value = spec.settings.*setting.member;
    facts[setting.name] = value ? Show(*value) : setting.none;
  });
  if (spec.optimizer) facts["the schedule"] = Show(spec.optimizer->schedule);
  for (const auto& [name, table] : spec.tables) {
    AddTableOptions(Subject("table", name), table, other.tables.at(name), facts);
  }
  facts.merge(HyperparameterFacts(spec, HyperparametersOf(spec), HyperparametersOf(other)));
  return facts;
}

std::vector<std::string> Differences(Facts stored, Facts wanted) {
  for (const auto& [subject, value] : wanted) stored.try_emplace(subject, "absent");
  std::vector<std::string> differences;
  for (const auto& [subject, value] : stored) {
    const std::string& other = wanted.try_emplace(subject, "absent").first->second;
    if (value == other) continue;
    differences.push_back(
        absl::StrFormat("%s is %s on the server, but %s here", subject, value, other));
  }
  return differences;
}

absl::Status RequireSame(const Facts& stored, const Facts& wanted) {
  constexpr size_t kShown = 4;
  std::vector<std::string> differences = Differences(stored, wanted);
  if (differences.empty()) return absl::OkStatus();
  if (differences.size() > kShown) {
    differences[kShown] = absl::StrCat("and ", differences.size() - kShown, " more differences");
    differences.resize(kShown + 1);
  }
  return InvalidArgument("it exists with another definition: %s. Use another name, or delete it",
                         absl::StrJoin(differences, "; "));
}

Facts Structure(const AccumulatorSpec& spec) {
  std::string shape = ToString(spec.shape);
  // ToString leaves out the last dimensions of a long shape.
  if (shape.ends_with("...]")) shape = "[" + absl::StrJoin(spec.shape.dims(), ", ") + "]";
  return {{"dtype", DTypeName(spec.dtype)}, {"shape", shape}, {"reduction", Show(spec.reduction)}};
}

}  // namespace

absl::Status CheckJoin(const AccumulatorSpec& stored, const AccumulatorSpec& wanted) {
  return RequireSame(Structure(stored), Structure(wanted));
}

absl::StatusOr<std::vector<std::string>> CheckJoin(const ModelSpec& stored,
                                                   const ModelSpec& wanted) {
  GP_RETURN_IF_ERROR(RequireSame(Structure(stored), Structure(wanted)));
  std::vector<std::string> warnings = Differences(Options(stored, wanted), Options(wanted, stored));
  for (std::string& warning : warnings) warning += "; the server's value stays";
  return warnings;
}

std::vector<std::string> CompareHyperparameters(const ModelSpec& spec,
                                                const HyperparametersByGroup& stored,
                                                const HyperparametersByGroup& wanted) {
  return Differences(HyperparameterFacts(spec, stored, wanted),
                     HyperparameterFacts(spec, wanted, stored));
}

std::vector<std::string> ChangedSettings(const Settings& before, const Settings& after) {
  std::vector<std::string> names;
  ForEachSetting([&](const auto& setting) {
    if (before.*setting.member != after.*setting.member) names.emplace_back(setting.name);
  });
  return names;
}

absl::StatusOr<Settings> MergeSettings(Settings base, const Settings& values,
                                       const std::vector<std::string>& names) {
  std::vector<std::string> known;
  ForEachSetting([&](const auto& setting) {
    known.emplace_back(setting.name);
    if (std::ranges::count(names, known.back()) > 0) base.*setting.member = values.*setting.member;
  });
  for (const std::string& name : names) {
    if (std::ranges::count(known, name) == 0) {
      return InvalidArgument("there is no setting %s; the settings are %s", Quote(name),
                             absl::StrJoin(known, ", "));
    }
  }
  GP_RETURN_IF_ERROR(Validate(base));
  return base;
}

}  // namespace gradpool
