#include "tests/model/simulation/random_model.h"

#include <cmath>

#include "absl/strings/str_cat.h"

namespace gradpool::simulation {
namespace {

std::string Ticks(std::optional<absl::Duration> duration) {
  return duration ? absl::StrCat(*duration / kTick) : "none";
}

}  // namespace

Settings RandomSettings(History& history) {
  Settings settings;
  if (history.Percent(35)) settings.quorum = history.Between(1, 4);
  if (history.Percent(50)) settings.backups = history.Between(1, 2);
  if (history.Percent(40)) settings.min_quorum = history.Between(1, settings.quorum.value_or(3));
  if (history.Percent(30)) settings.start_quorum = history.Between(2, 3);
  if (history.Percent(30)) settings.deadline = history.Between(0, 6) * kTick;
  if (history.Percent(30)) settings.grace = history.Between(0, 4) * kTick;
  if (history.Percent(40)) {
    settings.max_staleness = history.Between(1, 2);
    if (history.Percent(40)) settings.max_staleness.reset();
    settings.staleness_discount = 0.5 * history.Between(0, 2);
  }
  settings.repeat_pushes = history.Percent(20);
  settings.lease = history.Between(3, kLongestSettingTicks) * kTick;
  settings.max_idle = history.Between(2, kLongestSettingTicks) * kTick;
  return settings;
}

Values RandomVariables(History& history) {
  Values values;
  for (const std::string& name : kVariables) values.merge(RandomRows(history, name, 100));
  return values;
}

Push RandomPush(History& history, const std::string& worker, const ReferenceModel& reference) {
  Push push = {worker, reference.incarnation(), reference.step()};
  if (history.Percent(20)) push.local_step += history.Between(-3, 1);
  if (history.Percent(3)) push.incarnation = 1;
  push.weight = history.Between(0, 5);
  push.as_slices = history.Percent(30);
  for (const std::string& name : {kVariables[0], kVariables[1], kTable}) {
    if (history.Percent(70)) push.gradient.merge(RandomRows(history, name, 60));
  }
  if (history.Percent(6)) push.flaw = history.Percent(50) ? Push::Flaw::kShape : Push::Flaw::kNan;
  return push;
}

ModelSpec ToSpec(const Rules& rules, const Values& values, bool deterministic) {
  ModelSpec spec = {.variables = ToVariables(values),
                    .reduction = rules.averages ? Reduction::kMean : Reduction::kSum,
                    .deterministic = deterministic,
                    .settings = rules.settings};
  spec.tables[kTable] = {.dim = 1,
                         .dtype = DType::kFloat64,
                         .optimizer = Sgd{.lr = kTableRate},
                         .init = Table::Init::kZeros};
  if (rules.has_optimizer) spec.optimizer = Sgd{.lr = kFirstRate};
  return spec;
}

NamedTensors ToVariables(const Values& values) {
  NamedTensors variables;
  for (const std::string& name : kVariables) variables[name] = ToDense(values, name);
  return variables;
}

PushRequest ToRequest(const Push& push, const CallId& call, bool is_preview) {
  NamedGradients gradients;
  for (const auto& [cell, value] : push.gradient) {
    const std::string& name = cell.first;
    if (gradients.contains(name)) continue;
    gradients[name] = push.as_slices || name == kTable ? Gradient(ToSlices(push.gradient, name))
                                                       : Gradient(ToDense(push.gradient, name));
  }
  // A flaw comes after a sound gradient, which must not count either.
  if (push.flaw != Push::Flaw::kNone) {
    const bool nan = push.flaw == Push::Flaw::kNan;
    gradients[kVariables.back()] =
        Tensor::Full(DType::kFloat64, {kRows, nan ? 1 : 2}, nan ? NAN : 1);
  }
  if (is_preview) {
    for (auto& [name, gradient] : gradients) {
      gradient = std::visit([](const auto& whole) { return Gradient(OutlineOf(whole)); }, gradient);
    }
  }
  PushRequest request = {.call = call,
                         .stamp = {push.incarnation, push.local_step},
                         .bundle = {push.worker, std::move(gradients), push.weight},
                         .is_preview = is_preview};
  if (push.rate) request.riders.hyperparameters[""]["lr"] = *push.rate;
  return request;
}

std::string ToString(const Settings& s) {
  return absl::StrCat("quorum=", s.quorum ? absl::StrCat(*s.quorum) : "live",
                      " backups=", s.backups, " min_quorum=", s.min_quorum,
                      " start_quorum=", s.start_quorum, " deadline=", Ticks(s.deadline),
                      " grace=", Ticks(s.grace),
                      " max_staleness=", s.max_staleness ? absl::StrCat(*s.max_staleness) : "none",
                      " discount=", s.staleness_discount, " repeat_pushes=", s.repeat_pushes,
                      " lease=", Ticks(s.lease), " max_idle=", Ticks(s.max_idle));
}

std::string ToString(const Push& push) {
  constexpr const char* kFlaws[] = {"", " with a wrong shape", " with NaN"};
  return absl::StrCat(push.worker, " incarnation=", push.incarnation,
                      " local_step=", push.local_step, " weight=", push.weight,
                      push.rate ? absl::StrCat(" lr=", *push.rate) : "", ToString(push.gradient),
                      kFlaws[static_cast<int>(push.flaw)]);
}

}  // namespace gradpool::simulation
