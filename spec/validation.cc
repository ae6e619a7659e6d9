#include "spec/validation.h"

#include <cmath>
#include <map>
#include <optional>
#include <string>

#include "base/status.h"
#include "base/text/text.h"
#include "spec/forms.h"
#include "spec/hyperparameters.h"
#include "spec/settings.h"
#include "tensor/kernels.h"

namespace gradpool {
namespace {

constexpr int64_t kMaxTableDim = int64_t{1} << 20;
// Rows remember their last use in 32 bits.
constexpr int64_t kMaxEvictAfter = 1'000'000'000;
constexpr absl::Duration kMaxExpireAfter = absl::Seconds(1'000'000'000);
// Keeps the far tail of a normal distribution finite in float16.
constexpr double kMaxInitScale = 1000;

absl::Status AtLeast(const char* name, std::optional<int64_t> value, int64_t least) {
  if (!value || *value >= least) return absl::OkStatus();
  return InvalidArgument("%s is %d, and must be at least %d", name, *value, least);
}

absl::Status OneTo(const char* name, std::optional<int64_t> value, int64_t most) {
  if (!value || (*value >= 1 && *value <= most)) return absl::OkStatus();
  return InvalidArgument("%s is %d, and must be 1 to %d", name, *value, most);
}

bool IsKnown(DType dtype) { return dtype >= DType::kFloat16 && dtype <= DType::kBool; }

absl::Status RequireFloat(DType dtype) {
  if (IsKnown(dtype) && IsFloat(dtype)) return absl::OkStatus();
  return InvalidArgument("dtype is %s, and must be float16, bfloat16, float32 or float64",
                         IsKnown(dtype) ? DTypeName(dtype) : "unknown");
}

absl::Status ValidateReduction(Reduction reduction) {
  if (reduction == Reduction::kMean || reduction == Reduction::kSum) return absl::OkStatus();
  return InvalidArgument("reduction is %d, and must be mean or sum", static_cast<int>(reduction));
}

absl::Status ValidateVariable(const Tensor& value, std::optional<BufferRule> rule) {
  GP_RETURN_IF_ERROR(ByteSize(value.dtype(), value.shape()).status());
  if (rule && rule != BufferRule::kAverage && rule != BufferRule::kAssign) {
    return InvalidArgument("its buffer rule is %d, and must be average or assign",
                           static_cast<int>(*rule));
  }
  if (!IsFloat(value.dtype()) && rule != BufferRule::kAssign) {
    return InvalidArgument(
        "it is %s, which can be neither trained nor averaged; make it a float, or a buffer with "
        "the rule assign",
        DTypeName(value.dtype()));
  }
  if (!rule && !value.is_outline() &&
      !kernels::AllFinite(value.dtype(), value.data(), value.size())) {
    return InvalidArgument("its initial value holds NaN or infinity, and must be finite");
  }
  return absl::OkStatus();
}

absl::Status ValidateVariables(const ModelSpec& spec) {
  for (const auto& [name, rule] : spec.buffers) {
    if (!spec.variables.contains(name)) {
      return InvalidArgument("buffer %s is not a variable; the variables are %s", Quote(name),
                             QuoteKeys(spec.variables));
    }
  }
  for (const auto& [name, value] : spec.variables) {
    GP_RETURN_IF_ERROR(ValidateName(name, "a variable's name"));
    std::optional<BufferRule> rule;
    if (spec.buffers.contains(name)) rule = spec.buffers.at(name);
    const absl::Status status = ValidateVariable(value, rule);
    if (!status.ok()) return WithContext(status, "variable " + Quote(name));
  }
  return absl::OkStatus();
}

absl::Status ValidateTables(const ModelSpec& spec) {
  for (const auto& [name, table] : spec.tables) {
    GP_RETURN_IF_ERROR(ValidateName(name, "a table's name"));
    if (spec.variables.contains(name) || spec.groups.contains(name)) {
      return InvalidArgument("%s names both a table and a %s; rename one of them", Quote(name),
                             spec.groups.contains(name) ? "group" : "variable");
    }
    const absl::Status status = Validate(table);
    if (!status.ok()) return WithContext(status, "table " + Quote(name));
  }
  return absl::OkStatus();
}

absl::Status ValidateMember(const ModelSpec& spec, const std::string& member) {
  if (spec.buffers.contains(member)) {
    return InvalidArgument("%s is a buffer, which no optimizer trains", Quote(member));
  }
  const auto table = spec.tables.find(member);
  if (table != spec.tables.end() && table->second.optimizer) {
    return InvalidArgument("table %s has its own optimizer, and so cannot be in a group",
                           Quote(member));
  }
  if (table == spec.tables.end() && !spec.variables.contains(member)) {
    return InvalidArgument("there is no variable or table %s; the variables are %s", Quote(member),
                           QuoteKeys(spec.variables));
  }
  return absl::OkStatus();
}

absl::Status ValidateGroups(const ModelSpec& spec) {
  std::map<std::string_view, std::string_view> group_of;
  for (const auto& [name, group] : spec.groups) {
    GP_RETURN_IF_ERROR(ValidateName(name, "a group's name"));
    for (const std::string& member : group.variables) {
      absl::Status status = ValidateMember(spec, member);
      if (const auto [first, is_new] = group_of.emplace(member, name); !is_new) {
        status = InvalidArgument("%s is in group %s already, and may be named only once",
                                 Quote(member), Quote(first->second));
      }
      if (!status.ok()) return WithContext(status, "group " + Quote(name));
    }
  }
  return absl::OkStatus();
}

template <typename T>
absl::Status CheckSetting(const Setting<T>& setting, ValueTypeOf<T> value) {
  const char* name = setting.name;
  if constexpr (std::is_same_v<ValueTypeOf<T>, absl::Duration>) {
    const absl::Duration least = absl::Seconds(setting.least);
    if (value >= least) return absl::OkStatus();
    return InvalidArgument("%s is %s, and must be at least %s", name, absl::FormatDuration(value),
                           absl::FormatDuration(least));
  } else if constexpr (std::is_same_v<ValueTypeOf<T>, double>) {
    if (setting.is_limit ? value > setting.least : std::isfinite(value) && value >= setting.least)
      return absl::OkStatus();
    return InvalidArgument("%s is %g, and must be %s %g", name, value,
                           setting.is_limit ? "above" : "finite and at least", setting.least);
  } else {
    absl::Status status = AtLeast(name, value, static_cast<int64_t>(setting.least));
    if (status.ok() || setting.none == std::string_view("none")) return status;
    return InvalidArgument("%s, or %s", status.message(), Quote(setting.none));
  }
}

}  // namespace

absl::Status ValidateName(std::string_view name, std::string_view what) {
  if (!name.empty() && name.size() <= kMaxNameBytes && IsUtf8(name)) return absl::OkStatus();
  return InvalidArgument("%s must be 1 to %d bytes of UTF-8, but is %s (%d bytes)",
                         std::string(what), kMaxNameBytes, Quote(name), name.size());
}

absl::Status Validate(const AccumulatorSpec& spec) {
  GP_RETURN_IF_ERROR(RequireFloat(spec.dtype));
  GP_RETURN_IF_ERROR(ValidateReduction(spec.reduction));
  if (!spec.shape.has_rank()) return absl::OkStatus();
  Shape smallest = spec.shape.dims();
  for (int64_t& dim : smallest) {
    if (dim < kUnknownDim) {
      return InvalidArgument("shape is %s, and each dimension must be at least 0, or unknown (-1)",
                             ToString(spec.shape));
    }
    if (dim == kUnknownDim) dim = 0;
  }
  // The first dimension of a sparse accumulator only bounds its indices, and so may be any size.
  if (!smallest.empty()) smallest[0] = 0;
  return ByteSize(spec.dtype, smallest).status();
}

absl::Status Validate(const Settings& settings) {
  absl::Status status;
  ForEachSetting([&]<typename T>(const Setting<T>& setting) {
    if (const std::optional<ValueTypeOf<T>> value = settings.*setting.member)
      status.Update(CheckSetting(setting, *value));
  });
  if (status.ok() && settings.quorum && settings.min_quorum > *settings.quorum) {
    return InvalidArgument("min_quorum is %d, and must be 1 to the quorum, which is %d",
                           settings.min_quorum, *settings.quorum);
  }
  return status;
}

absl::Status Validate(const ModelSpec& spec) {
  if (spec.variables.empty() && spec.tables.empty()) {
    return InvalidArgument("there are no variables and no tables; a model needs at least one");
  }
  GP_RETURN_IF_ERROR(ValidateVariables(spec));
  GP_RETURN_IF_ERROR(ValidateTables(spec));
  GP_RETURN_IF_ERROR(ValidateGroups(spec));
  GP_RETURN_IF_ERROR(ValidateExports(spec));
  GP_RETURN_IF_ERROR(ValidateOptimizers(spec));
  GP_RETURN_IF_ERROR(ValidateReduction(spec.reduction));
  return Validate(spec.settings);
}

absl::Status Validate(const Table& table) {
  using enum Table::Init;
  GP_RETURN_IF_ERROR(OneTo("dim", table.dim, kMaxTableDim));
  GP_RETURN_IF_ERROR(RequireFloat(table.dtype));
  if (table.init != kNormal && table.init != kUniform && table.init != kZeros) {
    return InvalidArgument("init is %d, and must be normal, uniform or zeros",
                           static_cast<int>(table.init));
  }
  if (!(table.init_scale >= 0 && table.init_scale <= kMaxInitScale)) {
    return InvalidArgument("init_scale is %g, and must be 0 to %g", table.init_scale,
                           kMaxInitScale);
  }
  GP_RETURN_IF_ERROR(AtLeast("admit_after", table.admit_after, 1));
  GP_RETURN_IF_ERROR(OneTo("evict_after", table.evict_after, kMaxEvictAfter));
  if (table.expire_after &&
      (*table.expire_after < absl::Seconds(1) || *table.expire_after > kMaxExpireAfter)) {
    return InvalidArgument("expire_after is %g seconds, and must be 1 to %d",
                           absl::ToDoubleSeconds(*table.expire_after),
                           absl::ToInt64Seconds(kMaxExpireAfter));
  }
  return AtLeast("max_rows", table.max_rows, 1);
}

absl::Status ValidateWeighted(double weight, const Metrics& metrics) {
  // Weights scale float32 gradients, so they and their sum must be well within its range.
  constexpr double kLeastWeight = 1e-30;
  constexpr double kGreatestWeight = 1e30;
  if (weight != 0 && !(weight >= kLeastWeight && weight <= kGreatestWeight)) {
    return InvalidArgument("weight is %g, and must be 0, or %g to %g", weight, kLeastWeight,
                           kGreatestWeight);
  }
  for (const auto& [name, value] : metrics) {
    GP_RETURN_IF_ERROR(ValidateName(name, "a metric's name"));
    if (!std::isfinite(value) && weight != 0) {
      return InvalidArgument("metric %s is %g, and must be finite", Quote(name), value);
    }
  }
  return absl::OkStatus();
}

}  // namespace gradpool
