// What scripts/generate_python.py makes the package's optimizers and settings from.
#include <type_traits>

#include "python/binding/call.h"
#include "python/binding/casters.h"
#include "python/binding/module.h"
#include "spec/optimizer_kinds.h"
#include "spec/settings.h"

namespace gradpool::python {
namespace {

nb::list ListOptimizers() {
  nb::list all;
  for (const OptimizerDescription& optimizer : AllOptimizers()) {
    nb::dict defaults, slots, fields;
    for (const HyperparameterDescription& one : optimizer.hyperparameters) {
      const bool is_flag = one.range == HyperparameterDescription::Range::kFlag;
      defaults[one.name] = is_flag ? nb::cast(one.default_value != 0) : nb::cast(one.default_value);
    }
    for (const SlotDescription& slot : optimizer.slots) {
      if (slot.name != nullptr) slots[slot.name] = slot.only_with != nullptr ? slot.only_with : "";
    }
    fields["kind"] = static_cast<int>(optimizer.kind);
    fields["name"] = optimizer.name;
    fields["help"] = optimizer.help;
    fields["defaults"] = defaults;
    fields["slots"] = slots;
    all.append(fields);
  }
  return all;
}

nb::list ListSettings() {
  nb::list all;
  ForEachSetting([&]<typename T>(const Setting<T>& setting) {
    using Value = ValueTypeOf<T>;
    nb::dict fields;
    fields["name"] = setting.name;
    fields["help"] = setting.help;
    fields["default"] = Settings().*setting.member;
    fields["none"] = std::is_same_v<T, Value> ? "" : setting.none;
    fields["check"] = std::is_same_v<Value, absl::Duration> ? "seconds"
                      : std::is_same_v<Value, double>       ? "number"
                      : std::is_same_v<Value, bool>         ? "flag"
                                                            : "integer";
    all.append(fields);
  });
  return all;
}

}  // namespace

void BindDescriptions(nb::module_& module) {
  module.def("optimizers", ListOptimizers);
  module.def("settings", ListSettings);
}

}  // namespace gradpool::python
