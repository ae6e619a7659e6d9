#include "python/binding/arguments.h"

#include <string>
#include <type_traits>

#include "python/binding/arrays.h"
#include "python/binding/call.h"
#include "python/binding/casters.h"
#include "spec/settings.h"

namespace gradpool::python {
namespace {

void Read(nb::handle value, Tensor& out) { out = BorrowArray(value); }
void Read(nb::handle value, Settings& out) { ReadSettingsEdit(value)(out); }
void Read(nb::handle value, Gradient& out);
void Read(nb::handle value, Schedule& out);
void Read(nb::handle value, Optimizer& out);
void Read(nb::handle value, Table& out);
void Read(nb::handle value, Group& out);
void Read(nb::handle value, TableRows& out);
void Read(nb::handle value, Form& out);
void Read(nb::handle value, ExportedKey& out);
void Read(nb::handle value, Extra& out);
void Read(nb::handle value, Dataset& out);
void Read(nb::handle value, DataState& out);

template <typename T>
void Read(nb::handle value, T& out) {
  if constexpr (std::is_enum_v<T>) {
    out = static_cast<T>(nb::cast<int>(value));
  } else {
    out = nb::cast<T>(value);
  }
}

template <typename T>
void Read(nb::handle value, std::optional<T>& out) {
  if (value.is_none()) return out.reset();
  Read(value, out.emplace());
}

template <typename T>
void Read(nb::handle value, std::map<std::string, T>& out) {
  for (const auto [key, item] : nb::cast<nb::dict>(value)) {
    Read(item, out[nb::cast<std::string>(key)]);
  }
}

// Reads a dict's entries into fields, and leaves alone those that it lacks.
class Fields {
 public:
  explicit Fields(nb::handle fields) : fields_(nb::cast<nb::dict>(fields)) {}

  template <typename T>
  void operator()(const char* name, T& out) const {
    if (fields_.contains(name)) Read(nb::object(fields_[name]), out);
  }

 private:
  nb::dict fields_;
};

void Read(nb::handle value, Gradient& out) {
  if (!nb::isinstance<nb::tuple>(value)) return Read(value, out.emplace<Tensor>());
  const auto parts = nb::borrow<nb::tuple>(value);
  IndexedSlices& slices = out.emplace<IndexedSlices>();
  Read(parts[0], slices.indices);
  Read(parts[1], slices.values);
  Read(parts[2], slices.dense_shape);
}

void Read(nb::handle value, Schedule& out) {
  const Fields field(value);
  field("warmup_steps", out.warmup_steps);
  field("decay", out.decay);
  field("decay_steps", out.decay_steps);
  field("factor", out.factor);
}

void Read(nb::handle value, Optimizer& out) {
  const Fields field(value);
  field("kind", out.kind);
  field("hyperparameters", out.hyperparameters);
  field("schedule", out.schedule);
}

void Read(nb::handle value, Table& out) {
  const Fields field(value);
  field("dim", out.dim);
  field("dtype", out.dtype);
  field("optimizer", out.optimizer);
  field("init", out.init);
  field("init_scale", out.init_scale);
  field("seed", out.seed);
  field("admit_after", out.admit_after);
  field("evict_after", out.evict_after);
  field("max_rows", out.max_rows);
}

void Read(nb::handle value, Group& out) {
  const Fields field(value);
  field("variables", out.variables);
  field("hyperparameters", out.hyperparameters);
}

void Read(nb::handle value, TableRows& out) {
  const Fields field(value);
  field("ids", out.ids);
  field("values", out.values);
  field("state", out.state);
}

void Read(nb::handle value, Form& out) {
  std::tie(out.dtype, out.shape) = nb::cast<std::tuple<std::string, Shape>>(value);
}

void Read(nb::handle value, ExportedKey& out) {
  const Fields field(value);
  field("variable", out.variable);
  field("form", out.form);
}

void Read(nb::handle value, Extra& out) {
  const Fields field(value);
  field("form", out.form);
  field("kind", out.kind);
  const auto data = nb::cast<nb::bytes>(value["data"]);
  out.data.assign(data.c_str(), data.size());
}

void Read(nb::handle value, Dataset& out) {
  const Fields field(value);
  field("size", out.size);
  field("batch_size", out.batch_size);
  field("shuffle", out.shuffle);
  field("seed", out.seed);
  field("drop_last", out.drop_last);
  field("is_stream", out.is_stream);
}

void Read(nb::handle value, DataState& out) {
  const Fields field(value);
  field("dataset", out.dataset);
  field("finished_at", out.finished_at);
  for (const auto& [begin, end] :
       nb::cast<std::vector<std::tuple<int64_t, int64_t>>>(value["epochs"])) {
    out.epochs.push_back({begin, end});
  }
  for (const auto& [epoch, begin, end] :
       nb::cast<std::vector<std::tuple<int64_t, int64_t, int64_t>>>(value["lacking"])) {
    out.lacking.push_back({epoch, begin, end});
  }
}

template <typename T>
T ReadNew(nb::handle value) {
  T out;
  Read(value, out);
  return out;
}

}  // namespace

Gradient ReadGradient(nb::handle gradient) { return ReadNew<Gradient>(gradient); }
NamedTensors ReadTensors(nb::handle arrays) { return ReadNew<NamedTensors>(arrays); }
NamedGradients ReadGradients(nb::handle gradients) { return ReadNew<NamedGradients>(gradients); }
TableRows ReadRows(nb::handle rows) { return ReadNew<TableRows>(rows); }
Extras ReadExtras(nb::handle extras) { return ReadNew<Extras>(extras); }
Dataset ReadDataset(nb::handle fields) { return ReadNew<Dataset>(fields); }

ModelState ReadState(nb::handle state) {
  ModelState out;
  const Fields field(state);
  field("step", out.step);
  field("variables", out.variables);
  field("optimizer_state", out.optimizer_state);
  field("tables", out.tables);
  field("hyperparameters", out.hyperparameters);
  field("data", out.data);
  field("claims", out.claims);
  field("extras", out.extras);
  return out;
}

AccumulatorSpec ReadAccumulatorSpec(nb::handle fields) {
  AccumulatorSpec spec;
  std::optional<Shape> shape;
  const Fields field(fields);
  field("dtype", spec.dtype);
  field("shape", shape);
  field("reduction", spec.reduction);
  if (shape) spec.shape = *shape;
  return spec;
}

std::function<void(Settings&)> ReadSettingsEdit(nb::handle fields) {
  std::vector<std::function<void(Settings&)>> edits;
  ForEachSetting([&]<typename T>(const Setting<T>& setting) {
    if (!nb::cast<nb::dict>(fields).contains(setting.name)) return;
    const T value = ReadNew<T>(nb::object(fields[setting.name]));
    edits.emplace_back(
        [member = setting.member, value](Settings& settings) { settings.*member = value; });
  });
  return [edits = std::move(edits)](Settings& settings) {
    for (const auto& edit : edits) edit(settings);
  };
}

void ReadSpec(nb::handle fields, ModelSpec& spec) {
  const Fields field(fields);
  field("variables", spec.variables);
  field("tables", spec.tables);
  field("optimizer", spec.optimizer);
  field("groups", spec.groups);
  field("buffers", spec.buffers);
  field("reduction", spec.reduction);
  field("deterministic", spec.deterministic);
  field("settings", spec.settings);
  field("exports", spec.exports);
}

}  // namespace gradpool::python
