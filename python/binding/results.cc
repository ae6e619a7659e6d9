#include "python/binding/results.h"

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "python/binding/arrays.h"
#include "python/binding/call.h"
#include "python/binding/casters.h"
#include "spec/forms.h"
#include "spec/hyperparameters.h"
#include "spec/settings.h"

namespace gradpool::python {
namespace {

nb::dict Summary(const StepSummary& summary, int64_t step) {
  nb::dict fields;
  fields["step"] = step;
  fields["count"] = summary.count;
  fields["weight"] = summary.weight;
  fields["grad_norm"] = summary.grad_norm;
  fields["metrics"] = summary.metrics;
  return fields;
}

nb::dict ToPython(const Settings& settings) {
  nb::dict fields;
  ForEachSetting([&](const auto& setting) { fields[setting.name] = settings.*setting.member; });
  if (settings.quorum == kLive) fields["quorum"] = "live";
  return fields;
}

nb::dict ToPython(const WorkerInfo& worker) {
  nb::dict fields;
  fields["name"] = worker.name;
  fields["holds_lease"] = worker.holds_lease;
  fields["pushed"] = worker.pushed;
  fields["accepted"] = worker.accepted;
  fields["stale"] = worker.stale;
  fields["last_heard"] = worker.last_heard;
  fields["lateness"] = worker.lateness;
  fields["outlying"] = worker.outlying;
  fields["overflowing"] = worker.overflowing;
  return fields;
}

nb::dict ToPython(const ShardInfo& shard) {
  nb::dict fields;
  fields["address"] = shard.address;
  fields["problem"] = shard.problem;
  fields["memory_limit"] = shard.memory_limit;
  fields["memory_stored"] = shard.memory_stored;
  fields["memory_in_flight"] = shard.memory_in_flight;
  fields["bytes_received"] = shard.bytes_received;
  fields["bytes_sent"] = shard.bytes_sent;
  return fields;
}

nb::dict ToPython(const Extra& extra) {
  nb::dict fields;
  fields["form"] = nb::none();
  if (extra.form) fields["form"] = nb::make_tuple(extra.form->dtype, extra.form->shape);
  fields["kind"] = extra.kind;
  fields["data"] = nb::bytes(extra.data.data(), extra.data.size());
  return fields;
}

nb::tuple ToPython(const EpochCount& count) {
  return nb::make_tuple(count.finished, count.step, count.unfinished);
}

nb::dict ToPython(const DataState& state) {
  nb::dict dataset;
  dataset["size"] = state.dataset.size;
  dataset["batch_size"] = state.dataset.batch_size;
  dataset["shuffle"] = state.dataset.shuffle;
  dataset["seed"] = state.dataset.seed;
  dataset["drop_last"] = state.dataset.drop_last;
  dataset["is_stream"] = state.dataset.is_stream;
  nb::list epochs;
  for (const Interval& some : state.epochs) epochs.append(nb::make_tuple(some.begin, some.end));
  nb::list lacking;
  for (const Span& span : state.lacking)
    lacking.append(nb::make_tuple(span.epoch, span.begin, span.end));
  nb::dict fields;
  fields["dataset"] = dataset;
  fields["epochs"] = epochs;
  fields["lacking"] = lacking;
  fields["finished_at"] = state.finished_at;
  return fields;
}

using python::ToPython;

template <typename T>
nb::dict ToPython(const std::map<std::string, T>& values) {
  nb::dict converted;
  for (const auto& [name, value] : values) converted[nb::cast(name)] = ToPython(value);
  return converted;
}

template <typename T>
nb::list ToPython(const std::vector<T>& values) {
  nb::list converted;
  for (const T& value : values) converted.append(ToPython(value));
  return converted;
}

}  // namespace

nb::object ToPython(const Gradient& gradient) {
  if (const auto* dense = std::get_if<Tensor>(&gradient)) return ToArray(*dense);
  const auto& slices = std::get<IndexedSlices>(gradient);
  return nb::make_tuple(ToArray(slices.indices), ToArray(slices.values), slices.dense_shape);
}

nb::dict ToPython(const Verdict& verdict) {
  nb::dict fields;
  fields["accepted"] = verdict.accepted;
  fields["reason"] = verdict.reason;
  fields["step"] = verdict.step;
  return fields;
}

nb::dict ToPython(Snapshot snapshot, const Nesting& nesting) {
  nb::dict fields = Summary(snapshot, snapshot.step);
  fields["variables"] = nesting.Nest(std::move(snapshot.variables));
  fields["incarnation"] = snapshot.incarnation;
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
  return fields;
}

nb::dict ToPython(StepResult result, const Nesting& nesting) {
  nb::dict fields = ToPython(std::move(static_cast<Snapshot&>(result)), nesting);
  fields["accepted"] = result.accepted;
  fields["reason"] = result.reason;
  return fields;
}

nb::dict ToPython(const LookupResult& result) {
  nb::dict fields;
  fields["step"] = result.step;
  fields["rows"] = ToPython(result.rows);
  fields["incarnation"] = result.incarnation;
  return fields;
}

nb::dict ToPython(const StepGradient& gradient) {
  nb::dict fields = Summary(gradient, gradient.step);
  fields["gradients"] = ToPython(gradient.gradients);
  return fields;
}

nb::dict ToPython(const TableRows& rows) {
  nb::dict fields;
  fields["ids"] = ToArray(rows.ids);
  fields["values"] = ToArray(rows.values);
  fields["state"] = ToPython(rows.state);
  return fields;
}

nb::dict ToPython(const ModelState& state) {
  nb::dict fields;
  fields["step"] = state.step;
  fields["variables"] = ToPython(state.variables);
  fields["optimizer_state"] = ToPython(state.optimizer_state);
  fields["tables"] = ToPython(state.tables);
  fields["hyperparameters"] = state.hyperparameters;
  if (!state.data.empty()) fields["data"] = ToPython(state.data);
  if (!state.claims.empty()) fields["claims"] = state.claims;
  if (!state.extras.empty()) fields["extras"] = ToPython(state.extras);
  return fields;
}

nb::dict ToPython(const PartClaim& claim) {
  nb::dict fields;
  fields["part"] = claim.part;
  fields["unfinished"] = claim.unfinished;
  return fields;
}

nb::dict ToPython(const AccumulatorInfo& info) {
  nb::dict fields;
  fields["name"] = info.name;
  fields["sparse"] = info.sparse;
  fields["global_step"] = info.global_step;
  fields["num_accumulated"] = info.num_accumulated;
  fields["num_waiting"] = info.num_waiting;
  fields["accepted"] = info.accepted;
  fields["stale"] = info.stale;
  return fields;
}

nb::dict ToPython(const ModelInfo& info) {
  nb::dict fields;
  fields["name"] = info.name;
  fields["step"] = info.step;
  fields["settings"] = ToPython(info.spec.settings);
  fields["hyperparameters"] = HyperparametersOf(info.spec);
  fields["num_accumulated"] = info.num_accumulated;
  fields["num_waiting"] = info.num_waiting;
  fields["accepted"] = info.accepted;
  fields["stale"] = info.stale;
  fields["waiting_for"] = info.waiting_for;
  fields["warnings"] = info.warnings;
  fields["workers"] = ToPython(info.workers);
  fields["table_rows"] = info.table_rows;
  fields["steps_per_second"] = info.steps_per_second;
  fields["diverging"] = info.diverging;
  fields["memory"] = info.memory;
  fields["epochs"] = ToPython(info.epochs);
  return fields;
}

nb::dict ToPython(const CheckpointInfo& info) {
  nb::dict fields;
  fields["number"] = info.number;
  fields["tag"] = info.tag;
  fields["age"] = info.age;
  fields["steps"] = info.steps;
  fields["diverging"] = info.diverging;
  fields["bytes"] = info.bytes;
  return fields;
}

nb::dict ToPython(const ServerInfo& info) {
  nb::dict fields;
  fields["version"] = info.version;
  fields["memory_limit"] = info.memory_limit;
  fields["memory_stored"] = info.memory_stored;
  fields["memory_in_flight"] = info.memory_in_flight;
  fields["accumulators"] = ToPython(info.accumulators);
  fields["models"] = ToPython(info.models);
  fields["shards"] = ToPython(info.shards);
  fields["saves_checkpoints"] = info.saves_checkpoints;
  fields["last_checkpoint"] = nb::none();
  if (info.last_checkpoint) fields["last_checkpoint"] = ToPython(*info.last_checkpoint);
  fields["failed_checkpoints"] = info.failed_checkpoints;
  fields["warnings"] = info.warnings;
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
    const Form form = exported == spec.exports.end() ? own : exported->second.form.value_or(own);
    buffers[nb::cast(name)] = nb::make_tuple(form.dtype, form.shape);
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
