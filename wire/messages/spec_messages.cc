#include <cmath>
#include <optional>

#include "base/status.h"
#include "base/text/text.h"
#include "spec/settings.h"
#include "wire/messages/messages.h"

namespace gradpool::wire {
namespace {

absl::Status UnknownEnum(const char* field, int value) {
  return InvalidArgument("%s is %d, which is not one of its enum's values", field, value);
}

v1::Reduction EncodeReduction(Reduction reduction) {
  return reduction == Reduction::kSum ? v1::REDUCTION_SUM : v1::REDUCTION_MEAN;
}

absl::StatusOr<Reduction> DecodeReduction(v1::Reduction reduction) {
  if (!v1::Reduction_IsValid(reduction)) return UnknownEnum("reduction", reduction);
  return reduction == v1::REDUCTION_SUM ? Reduction::kSum : Reduction::kMean;
}

void EncodeOptimizer(const Optimizer& optimizer, v1::Optimizer& message) {
  message.set_kind(static_cast<v1::OptimizerKind>(optimizer.kind));
  Encode(optimizer.hyperparameters, *message.mutable_hyperparameters());
  v1::Schedule& schedule = *message.mutable_schedule();
  schedule.set_warmup_steps(optimizer.schedule.warmup_steps);
  schedule.set_decay(static_cast<v1::Decay>(optimizer.schedule.decay));
  schedule.set_decay_steps(optimizer.schedule.decay_steps);
  schedule.set_factor(optimizer.schedule.factor);
}

absl::StatusOr<Optimizer> DecodeOptimizer(const v1::Optimizer& message) {
  if (message.kind() == v1::OPTIMIZER_KIND_UNSPECIFIED ||
      !v1::OptimizerKind_IsValid(message.kind())) {
    return UnknownEnum("an optimizer's kind", message.kind());
  }
  const v1::Schedule& schedule = message.schedule();
  if (!v1::Decay_IsValid(schedule.decay())) return UnknownEnum("decay", schedule.decay());
  return Optimizer{static_cast<Optimizer::Kind>(message.kind()),
                   Decode(message.hyperparameters()),
                   {schedule.warmup_steps(), static_cast<Schedule::Decay>(schedule.decay()),
                    schedule.decay_steps(), schedule.factor()}};
}

template <typename T>
const google::protobuf::FieldDescriptor* FieldOf(const Setting<T>& setting) {
  const char* unit = std::is_same_v<ValueTypeOf<T>, absl::Duration> ? "_seconds" : "";
  return v1::Settings::descriptor()->FindFieldByName(std::string(setting.name) + unit);
}

}  // namespace

void Encode(const HyperparametersByGroup& values, MessageMap<v1::Hyperparameters>& message) {
  for (const auto& [group, own] : values) Encode(own, *message[group].mutable_values());
}

HyperparametersByGroup Decode(const MessageMap<v1::Hyperparameters>& message) {
  HyperparametersByGroup values;
  for (const auto& [group, own] : message) values[group] = Decode(own.values());
  return values;
}

void Encode(const AccumulatorSpec& spec, bool sparse, v1::AccumulatorSpec& message) {
  message.set_sparse(sparse);
  message.set_dtype(Encode(spec.dtype));
  message.set_reduction(EncodeReduction(spec.reduction));
  if (!spec.shape.has_rank()) return;
  message.mutable_shape()->mutable_dims()->Assign(spec.shape.dims().begin(),
                                                  spec.shape.dims().end());
}

absl::StatusOr<AccumulatorSpec> Decode(const v1::AccumulatorSpec& message) {
  AccumulatorSpec spec;
  GP_ASSIGN_OR_RETURN(spec.dtype, Decode(message.dtype()));
  GP_ASSIGN_OR_RETURN(spec.reduction, DecodeReduction(message.reduction()));
  if (message.has_shape()) {
    spec.shape = Shape(message.shape().dims().begin(), message.shape().dims().end());
  }
  return spec;
}

void Encode(const Settings& settings, v1::Settings& message) {
  const google::protobuf::Reflection& fields = *v1::Settings::GetReflection();
  ForEachSetting([&]<typename T>(const Setting<T>& setting) {
    using Value = ValueTypeOf<T>;
    const std::optional<Value> value = settings.*setting.member;
    if (!value) return;
    if constexpr (std::is_same_v<Value, absl::Duration>) {
      fields.SetDouble(&message, FieldOf(setting), absl::ToDoubleSeconds(*value));
    } else if constexpr (std::is_same_v<Value, double>) {
      fields.SetDouble(&message, FieldOf(setting), *value);
    } else if constexpr (std::is_same_v<Value, bool>) {
      fields.SetBool(&message, FieldOf(setting), *value);
    } else {
      fields.SetInt64(&message, FieldOf(setting), *value);
    }
  });
  message.set_unbounded_staleness(!settings.max_staleness);
}

absl::StatusOr<Settings> Decode(const v1::Settings& message) {
  const google::protobuf::Reflection& fields = *v1::Settings::GetReflection();
  Settings settings;
  absl::Status status;
  ForEachSetting([&]<typename T>(const Setting<T>& setting) {
    using Value = ValueTypeOf<T>;
    const auto* field = FieldOf(setting);
    if (field->has_presence() && !fields.HasField(message, field)) return;
    T& value = settings.*setting.member;
    if constexpr (std::is_same_v<Value, absl::Duration>) {
      const double seconds = fields.GetDouble(message, field);
      if (std::isnan(seconds))
        return status.Update(InvalidArgument("%s is NaN; it must be in seconds", setting.name));
      value = absl::Seconds(seconds);
    } else if constexpr (std::is_same_v<Value, double>) {
      value = fields.GetDouble(message, field);
    } else if constexpr (std::is_same_v<Value, bool>) {
      value = fields.GetBool(message, field);
    } else {
      value = fields.GetInt64(message, field);
    }
  });
  GP_RETURN_IF_ERROR(status);
  if (message.unbounded_staleness()) settings.max_staleness = std::nullopt;
  return settings;
}

void Encode(const Table& table, v1::Table& message) {
  message.set_dim(table.dim);
  message.set_dtype(Encode(table.dtype));
  if (table.optimizer) EncodeOptimizer(*table.optimizer, *message.mutable_optimizer());
  message.set_init(static_cast<v1::TableInit>(static_cast<int>(table.init) + 1));
  message.set_init_scale(table.init_scale);
  message.set_seed(table.seed.value_or(0));
  message.set_is_seeded(table.seed.has_value());
  message.set_admit_after(table.admit_after);
  if (table.evict_after) message.set_evict_after(*table.evict_after);
  if (table.max_rows) message.set_max_rows(*table.max_rows);
  if (table.expire_after)
    message.set_expire_after_seconds(absl::ToDoubleSeconds(*table.expire_after));
}

absl::StatusOr<Table> Decode(const v1::Table& message) {
  Table table = {.dim = message.dim()};
  if (message.seed() != 0 || message.is_seeded()) table.seed = message.seed();
  if (message.dtype() != v1::DATA_TYPE_UNSPECIFIED) {
    GP_ASSIGN_OR_RETURN(table.dtype, Decode(message.dtype()));
  }
  if (message.has_optimizer()) {
    GP_ASSIGN_OR_RETURN(table.optimizer, DecodeOptimizer(message.optimizer()));
  }
  if (!v1::TableInit_IsValid(message.init())) return UnknownEnum("init", message.init());
  if (message.init() != v1::TABLE_INIT_UNSPECIFIED) {
    table.init = static_cast<Table::Init>(message.init() - 1);
  }
  if (message.has_init_scale()) table.init_scale = message.init_scale();
  if (message.has_admit_after()) table.admit_after = message.admit_after();
  if (message.has_evict_after()) table.evict_after = message.evict_after();
  if (message.has_max_rows()) table.max_rows = message.max_rows();
  if (std::isnan(message.expire_after_seconds()))
    return InvalidArgument("expire_after is NaN; it must be in seconds");
  if (message.has_expire_after_seconds())
    table.expire_after = absl::Seconds(message.expire_after_seconds());
  return table;
}

void Encode(const Form& form, v1::Form& message) {
  message.set_dtype(form.dtype);
  message.mutable_shape()->Assign(form.shape.begin(), form.shape.end());
}

Form Decode(const v1::Form& message) {
  return {message.dtype(), Shape(message.shape().begin(), message.shape().end())};
}

void Encode(const ModelSpec& spec, PayloadWriter* payload, v1::ModelSpec& message) {
  for (const auto& [name, tensor] : spec.variables) {
    v1::Tensor& variable = (*message.mutable_variables())[name];
    payload != nullptr ? payload->Put(tensor, variable) : EncodeOutline(tensor, variable);
  }
  EncodeEach(spec.tables, *message.mutable_tables());
  if (spec.optimizer) EncodeOptimizer(*spec.optimizer, *message.mutable_optimizer());
  for (const auto& [name, group] : spec.groups) {
    v1::Group& encoded = (*message.mutable_groups())[name];
    encoded.mutable_variables()->Assign(group.variables.begin(), group.variables.end());
    Encode(group.hyperparameters, *encoded.mutable_hyperparameters());
  }
  for (const auto& [name, rule] : spec.buffers) {
    (*message.mutable_buffers())[name] =
        rule == BufferRule::kAssign ? v1::BUFFER_RULE_ASSIGN : v1::BUFFER_RULE_AVERAGE;
  }
  message.set_reduction(EncodeReduction(spec.reduction));
  message.set_deterministic(spec.deterministic);
  Encode(spec.settings, *message.mutable_settings());
  for (const auto& [key, wanted] : spec.exports) {
    v1::ExportedKey& encoded = (*message.mutable_exports())[key];
    encoded.set_variable(wanted.variable);
    if (wanted.form) Encode(*wanted.form, *encoded.mutable_form());
  }
}

absl::StatusOr<ModelSpec> Decode(const v1::ModelSpec& message, PayloadReader* payload) {
  ModelSpec spec = {.deterministic = message.deterministic()};
  for (const auto& [name, variable] : message.variables()) {
    auto tensor = payload != nullptr ? payload->Get(variable) : DecodeOutline(variable);
    if (!tensor.ok()) return WithContext(tensor.status(), "variable " + Quote(name));
    spec.variables.emplace(name, *std::move(tensor));
  }
  for (const auto& [name, encoded] : message.tables()) {
    auto table = Decode(encoded);
    if (!table.ok()) return WithContext(table.status(), "table " + Quote(name));
    spec.tables.emplace(name, *std::move(table));
  }
  if (message.has_optimizer()) {
    GP_ASSIGN_OR_RETURN(spec.optimizer, DecodeOptimizer(message.optimizer()));
  }
  for (const auto& [name, group] : message.groups()) {
    spec.groups[name] = {{group.variables().begin(), group.variables().end()},
                         Decode(group.hyperparameters())};
  }
  for (const auto& [name, rule] : message.buffers()) {
    if (rule != v1::BUFFER_RULE_ASSIGN && rule != v1::BUFFER_RULE_AVERAGE) {
      return WithContext(UnknownEnum("its rule", rule), "buffer " + Quote(name));
    }
    spec.buffers[name] =
        rule == v1::BUFFER_RULE_ASSIGN ? BufferRule::kAssign : BufferRule::kAverage;
  }
  GP_ASSIGN_OR_RETURN(spec.reduction, DecodeReduction(message.reduction()));
  GP_ASSIGN_OR_RETURN(spec.settings, Decode(message.settings()));
  for (const auto& [key, wanted] : message.exports()) {
    spec.exports[key] = {wanted.variable(),
                         wanted.has_form() ? std::optional(Decode(wanted.form())) : std::nullopt};
  }
  return spec;
}

}  // namespace gradpool::wire
