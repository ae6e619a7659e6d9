#include "model/workers/bulletin.h"

#include <utility>

#include "base/status.h"
#include "spec/forms.h"
#include "spec/hyperparameters.h"

namespace gradpool {
namespace {

std::optional<double> Find(const HyperparametersByGroup& values, const std::string& group,
                           const std::string& name) {
  const auto own = values.find(group);
  if (own == values.end() || !own->second.contains(name)) return std::nullopt;
  return own->second.at(name);
}

}  // namespace

Bulletin::Bulletin(const ModelSpec& spec)
    : spec_(spec), hyperparameters_(HyperparametersOf(spec)), shown_(hyperparameters_) {}

HyperparametersByGroup Bulletin::ChangesBy(const Riders& riders, int64_t local_step) const {
  HyperparametersByGroup changes;
  for (const auto& [group, values] : riders.scheduled) {
    for (const auto& [name, value] : values) {
      if (Find(set_at_, group, name) < static_cast<double>(local_step))
        changes[group][name] = value;
    }
  }
  for (const auto& [group, values] : riders.hyperparameters) {
    for (const auto& [name, value] : values) {
      if (!Find(riders_.hyperparameters, group, name)) changes[group][name] = value;
    }
  }
  return changes;
}

absl::Status Bulletin::Check(const Riders& riders, int64_t local_step) const {
  // Values that come too late must be valid all the same, or a mistake would show only at times.
  for (const HyperparametersByGroup& values :
       {riders.hyperparameters, ChangesBy(riders, local_step)}) {
    if (values.empty()) continue;
    GP_RETURN_IF_ERROR(ChangeHyperparameters(spec_, hyperparameters_, values).status());
  }
  if (riders.extras.empty()) return absl::OkStatus();
  Extras extras = riders_.extras;
  extras.insert(extras_.begin(), extras_.end());
  return ValidateExtras(riders.extras, extras);
}

void Bulletin::Ride(Riders riders, int64_t local_step, int64_t step) {
  for (const auto& [group, values] : ChangesBy(riders, local_step)) {
    for (const auto& [name, value] : values) {
      const bool is_scheduled = !Find(riders.hyperparameters, group, name);
      hyperparameters_[group][name] = value;
      set_at_[group][name] = static_cast<double>(is_scheduled ? local_step : step);
    }
  }
  for (auto& [group, values] : riders.hyperparameters) riders_.hyperparameters[group].merge(values);
  riders_.extras.merge(riders.extras);
}

void Bulletin::EndStep() {
  // Riders that lost are answered too, so that their senders learn of it.
  if (hyperparameters_ != shown_ || !riders_.hyperparameters.empty()) ShowHyperparameters();
  shown_set_at_ = set_at_;
  Show({}, std::exchange(riders_, {}).extras);
}

void Bulletin::ShowHyperparameters() {
  shown_ = hyperparameters_;
  shown_set_at_ = set_at_;
  shown_revision_ = ++revision_;
}

absl::Status Bulletin::SetHyperparameters(const HyperparametersByGroup& changes,
                                          std::optional<int64_t> step) {
  GP_ASSIGN_OR_RETURN(hyperparameters_, ChangeHyperparameters(spec_, hyperparameters_, changes));
  for (const auto& [group, values] : changes) {
    for (const auto& [name, value] : values) {
      set_at_[group].erase(name);
      if (step) set_at_[group][name] = static_cast<double>(*step);
    }
  }
  ShowHyperparameters();
  return absl::OkStatus();
}

void Bulletin::Edit(const std::vector<std::string>& variables, Extras extras,
                    const std::string& worker) {
  for (const std::string& name : variables) {
    if (spec_.buffers.contains(name)) last_edits_[name] = {revision_ + 1, worker};
  }
  for (const auto& [name, extra] : extras) {
    last_edits_[name] = {revision_ + 1, worker};
    riders_.extras.erase(name);
  }
  Show(variables, std::move(extras));
}

std::vector<std::string> Bulletin::EditedBehind(const std::string& worker,
                                                uint64_t revision) const {
  std::vector<std::string> names;
  if (revision == revision_) return names;
  for (const auto& [name, edit] : last_edits_) {
    if (edit.revision > revision && edit.worker != worker) names.push_back(name);
  }
  return names;
}

void Bulletin::Show(const std::vector<std::string>& variables, Extras extras) {
  if (variables.empty() && extras.empty()) return;
  ++revision_;
  for (const std::string& name : variables) variable_revisions_[name] = revision_;
  for (auto& [name, extra] : extras) {
    extras_[name] = std::move(extra);
    extra_revisions_[name] = revision_;
  }
}

void Bulletin::Reset(HyperparametersByGroup hyperparameters, HyperparametersByGroup set_at,
                     Extras extras) {
  hyperparameters_ = std::move(hyperparameters);
  set_at_ = std::move(set_at);
  ShowHyperparameters();
  riders_ = {};
  extras_ = std::move(extras);
  extra_revisions_.clear();
  variable_revisions_.clear();
  last_edits_.clear();
}

News Bulletin::Since(std::optional<uint64_t> revision) const {
  News news = {.revision = revision_};
  if (revision == revision_) return news;
  if (!revision || *revision < shown_revision_) {
    news.hyperparameters = shown_;
    news.set_at = shown_set_at_;
  }
  if (!revision) {
    news.extras = extras_;
    return news;
  }
  for (const auto& [name, changed] : variable_revisions_) {
    if (changed > *revision) news.edited.push_back(name);
  }
  for (const auto& [name, changed] : extra_revisions_) {
    if (changed > *revision) news.extras[name] = extras_.at(name);
  }
  return news;
}

}  // namespace gradpool
