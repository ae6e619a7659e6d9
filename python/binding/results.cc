#include "python/binding/results.h"

#include <utility>

#include "python/binding/arrays.h"
#include "spec/forms.h"
#include "spec/hyperparameters.h"
#include "spec/settings.h"

namespace gradpool::python {

nb::object ToPython(const Tensor& tensor) { return ToArray(tensor); }

nb::object ToPython(const Gradient& gradient) {
  if (const auto* dense = std::get_if<Tensor>(&gradient)) return ToArray(*dense);
  const auto& slices = std::get<IndexedSlices>(gradient);
  return nb::make_tuple(ToArray(slices.indices), ToArray(slices.values), slices.dense_shape);
}

nb::dict ToPython(Snapshot snapshot, const Nesting& nesting) {
  nb::dict fields = ToPython(snapshot);
  fields["variables"] = nesting.Nest(std::move(snapshot.variables));
  // The class has defaults for the rest, which most steps lack.
  const News& news = snapshot.news;
  if (news.revision != 0) fields["_revision"] = news.revision;
  if (!news.hyperparameters.empty()) {
    fields["hyperparameters"] = news.hyperparameters;
    fields["_set_at"] = news.set_at;
  }
  if (!news.edited.empty()) fields["edited"] = news.edited;
  if (!news.extras.empty()) fields["_extras"] = ToPython(news.extras);
  if (!news.epochs.empty()) fields["_epochs"] = ToPython(news.epochs);
  if (!snapshot.changes.empty()) fields["changes"] = ToPython(snapshot.changes);
  return fields;
}

nb::dict ToPython(StepResult result, const Nesting& nesting) {
  nb::dict fields = ToPython(std::move(static_cast<Snapshot&>(result)), nesting);
  fields["accepted"] = result.accepted;
  fields["reason"] = result.reason;
  return fields;
}

nb::dict ToPython(const Extra& extra) {
  nb::dict fields;
  fields["form"] = extra.form;
  fields["kind"] = extra.kind;
  fields["data"] = nb::bytes(extra.data.data(), extra.data.size());
  return fields;
}

nb::dict ToPython(const ModelState& state) {
  nb::dict fields = ToPython<ModelState>(state);
  if (state.data.empty()) nb::del(fields["data"]);
  if (state.claims.empty()) nb::del(fields["claims"]);
  if (state.extras.empty()) nb::del(fields["extras"]);
  return fields;
}

nb::dict ToPython(const ModelInfo& info) {
  const Settings& values = info.spec.settings;
  nb::dict settings;
  ForEachSetting([&](const auto& setting) { settings[setting.name] = values.*setting.member; });
  if (values.quorum == kLive) settings["quorum"] = "live";
  nb::dict fields = ToPython<ModelInfo>(info);
  fields["settings"] = settings;
  fields["hyperparameters"] = HyperparametersOf(info.spec);
  nb::dict tables;
  for (const auto& [name, table] : info.spec.tables) {
    nb::dict options;
    options["admit_after"] = table.admit_after;
    options["evict_after"] = table.evict_after;
    options["expire_after"] = table.expire_after;
    options["max_rows"] = table.max_rows;
    tables[nb::cast(name)] = options;
  }
  fields["table_options"] = tables;
  return fields;
}

nb::dict LayoutOf(const ModelSpec& spec) {
  nb::dict variables;
  for (const auto& [name, tensor] : spec.variables) {
    variables[nb::cast(name)] = nb::make_tuple(DTypeName(tensor.dtype()), tensor.shape());
  }
  nb::dict buffers;
  for (const auto& [name, rule] : spec.buffers) {
    const auto exported = spec.exports.find(name);
    const Form own = FormOf(spec.variables.at(name));
    buffers[nb::cast(name)] =
        exported == spec.exports.end() ? own : exported->second.form.value_or(own);
  }
  nb::dict tables;
  for (const auto& [name, table] : spec.tables) {
    tables[nb::cast(name)] = nb::make_tuple(DTypeName(table.dtype), Shape{0, table.dim});
  }
  nb::dict fields;
  fields["variables"] = variables;
  fields["tables"] = tables;
  fields["buffers"] = buffers;
  return fields;
}

}  // namespace gradpool::python
