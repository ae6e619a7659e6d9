// Random models and pushes, and their translation from the reference's terms into gradpool's.
#pragma once

#include <string>

#include "tests/model/simulation/reference_model.h"
#include "tests/support/lone_model.h"

namespace gradpool::simulation {

// No duration in random settings is longer.
inline constexpr int64_t kLongestSettingTicks = 20;

Settings RandomSettings(History& history);
Values RandomVariables(History& history);
// Mostly for the reference's step and incarnation, and mostly sound.
Push RandomPush(History& history, const std::string& worker, const ReferenceModel& reference);

ModelSpec ToSpec(const Rules& rules, const Values& values, bool deterministic);
NamedTensors ToVariables(const Values& values);
PushRequest ToRequest(const Push& push, const CallId& call, bool is_preview);

std::string ToString(const Settings& settings);
std::string ToString(const Push& push);

}  // namespace gradpool::simulation
